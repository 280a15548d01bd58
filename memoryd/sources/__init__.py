"""Parsers for frontends and export files, and the diff that synchronizes their chats with the store."""

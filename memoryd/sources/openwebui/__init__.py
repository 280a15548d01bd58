"""Readers of Open WebUI's chats."""

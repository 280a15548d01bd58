"""Queries on messages, turns and their queues."""

"""Hybrid search over messages and memos."""

"""Queries on memos: facts, lore, summaries, the recap and profile lines."""

"""Extraction of facts, lore and summaries from messages, and their consolidation."""

"""Batching pending messages, calling an extractor and committing its results."""

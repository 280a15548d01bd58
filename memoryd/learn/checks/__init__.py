"""Checks of an LLM's proposals against the messages and facts that they cite."""

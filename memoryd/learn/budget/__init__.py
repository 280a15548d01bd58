"""Limits on background LLM use: the daily cap, throttling and backlog approval."""

"""Prompt assembly: the stable block, the chat window and the turn block."""

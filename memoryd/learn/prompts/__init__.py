"""LLM prompt templates, each with its response schema and parser."""

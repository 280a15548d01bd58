"""Dates in natural language: the one parser behind queries, the built-in extractor and the agenda."""

"""Permanent erasure."""

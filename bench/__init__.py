"""Benchmarks of recall. See docs/benchmarks.md."""

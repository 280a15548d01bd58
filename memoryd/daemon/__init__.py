"""The daemon process and its background jobs."""

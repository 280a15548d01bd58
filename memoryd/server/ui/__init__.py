"""The web UI: server-rendered HTML with no JavaScript."""

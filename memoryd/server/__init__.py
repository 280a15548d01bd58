"""The HTTP server: API, proxy and web UI."""

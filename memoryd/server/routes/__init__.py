"""One module per topic. Each has a `router`, which `server/app.py` registers."""

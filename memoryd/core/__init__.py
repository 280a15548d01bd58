"""Types, errors, settings and text functions that every layer uses."""

"""Frontend installation and configuration for `memoryd connect`."""

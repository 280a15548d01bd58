"""The operations that the commands, routes and page call."""

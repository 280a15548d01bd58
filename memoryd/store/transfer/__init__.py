"""Copying data between spaces, databases and export files."""

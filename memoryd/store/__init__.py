"""Database tables and queries. No other package uses SQL."""

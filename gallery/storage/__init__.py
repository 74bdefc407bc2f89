"""The database, which is the only record of who is enrolled."""

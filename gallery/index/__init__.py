"""Finding the nearest people, with an index that is derived from the database."""

"""From distances to decisions: the normalised score and everything that uses it."""

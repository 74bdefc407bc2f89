"""Enrolled people and the search among them: storage, the index and match decisions."""

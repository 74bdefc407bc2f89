"""Gait identification. Each subpackage is a link to the folder of that name at the top of the repository."""

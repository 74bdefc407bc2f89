"""Recordings and live cameras: when was an enrolled person seen? docs/watching.md describes them."""

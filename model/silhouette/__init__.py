"""Masks to a checked, aligned walk at the model's frame rate."""

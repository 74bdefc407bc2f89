"""Measuring accuracy on labelled walks."""

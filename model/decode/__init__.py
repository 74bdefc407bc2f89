"""Decodes an upload into frames of pixels, within resource limits: archives, images, arrays, JSON and video."""

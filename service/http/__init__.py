"""Holds the documented Ray Serve import path. The HTTP interface is in `service/api/`."""

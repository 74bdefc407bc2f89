"""The HTTP interface: the server, keys, uploads and routes."""

"""The gaitdef command."""

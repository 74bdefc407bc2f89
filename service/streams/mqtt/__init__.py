"""Publishes the feed and each camera's state to an MQTT broker."""

"""Training the network's weights."""

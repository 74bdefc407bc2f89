"""Running the network quickly on a CPU or a GPU."""

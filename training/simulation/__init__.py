"""Synthetic walkers, and simulated cameras and segmenters. It uses no outside data, and runs on a CPU or a GPU."""

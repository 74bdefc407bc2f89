"""Calibration: fitting the model that turns a score into a false match probability."""

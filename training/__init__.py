"""Data sets, training, evaluation, calibration and export."""

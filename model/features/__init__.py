"""What is measured from aligned masks: contours, their deformation field, profiles and cadence."""

"""Walk to embedding: reading masks, alignment, contours, registration, network and weights."""

"""Finding people in ordinary video: detect them now and then, and outline each from frame to frame."""

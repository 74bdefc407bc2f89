"""The size and levels of an aligned mask, which every stage shares."""

HEIGHT, WIDTH = 64, 44
COVERAGE_THRESHOLD = 128  # a pixel belongs to the body if its coverage, from 0 to 255, is at least this
ALIGNED_SHAPES = ((HEIGHT, WIDTH), (HEIGHT, HEIGHT))  # gaitdef's own, and OpenGait's
MIN_BODY_HEIGHT = 8  # pixels; anything shorter is a speck on an empty frame

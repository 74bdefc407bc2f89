"""Transforms of a clip before it is embedded: mirroring it to face left, and perturbing its body build."""

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.model.silhouette.walk import Masks, compute_signed_distance

_SMOOTHING_SIGMA = 0.8  # Gaussian sigma in pixels; smoothing lets an outline move by a fraction of a pixel
# The pixels by which each row's outline moves outwards: a triangle wave with four periods from head to foot.
_ROW_OFFSETS = np.interp(np.arange(HEIGHT), np.linspace(0, HEIGHT - 1, 9), [0.8, -0.8] * 4 + [0.8])[:, None]

SHIN_ROW = 44  # the first row below the knee
HEAD_ON = 1.5  # pixels a frame; a smaller `estimate_direction` means a walk towards or away from the camera


# Twins: copies of a walk with a slightly different body build, used to predict the distance of impostors from it.
# Anything that two walks share, such as a segmenter, a slow camera or a turning path, brings them closer together. A
# twin shares all of these, so its distance shrinks as an impostor's does. Measuring it needs no labels and no second
# person.


def build_perturbed_walks(masks: Masks) -> list[Masks]:
    """Two perturbed copies: each is fuller where the other is slimmer."""
    distances = np.array([cv2.GaussianBlur(compute_signed_distance(mask), (0, 0), _SMOOTHING_SIGMA) for mask in masks])
    return [(distances > -offsets.astype(np.float32)).view(np.uint8) for offsets in (_ROW_OFFSETS, -_ROW_OFFSETS)]


def estimate_direction(masks: NDArray[np.uint8]) -> float:
    """Estimate the direction of travel. The result is positive for someone walking to the left.

    It is how much more the lower legs overlap the next frame when shifted one pixel right than one pixel left. A
    planted foot slides slowly backwards through aligned frames, whereas a swinging foot moves too far to overlap.
    """
    current, following = masks[:-1, SHIN_ROW:], masks[1:, SHIN_ROW:]
    right, left = current[..., :-1] & following[..., 1:], current[..., 1:] & following[..., :-1]
    return (int(np.count_nonzero(right)) - int(np.count_nonzero(left))) / max(len(current), 1)


def face_left(masks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    if estimate_direction(masks) > -HEAD_ON:
        return masks
    mirrored = masks[..., ::-1]
    # Alignment leaves the body's middle just right of the centre line, and mirroring moves it to the left. If so, shift
    # it back by one pixel.
    if 2 * np.count_nonzero(mirrored[..., : WIDTH // 2]) > np.count_nonzero(mirrored):
        return np.pad(mirrored[..., :-1], ((0, 0), (0, 0), (1, 0)))
    return np.ascontiguousarray(mirrored)

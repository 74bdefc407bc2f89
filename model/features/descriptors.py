"""Direct measurements of aligned masks: the body's profile, and the stride period."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.model.silhouette.measures import measure_mean_change

_MAX_CHANGE = 4.0  # pixels; a larger change means that a limb has appeared, and its size does not matter
_MEASURE_COUNT = 5

MIN_STRIDE_FRAMES, MAX_STRIDE_FRAMES = 19, 35  # frames in a stride of two steps
_MIN_PAIRS = 4  # a lag is tested only if at least this many pairs of frames are that far apart
# The width of the Gaussian, in log stride. It is about the spread between people, and three times the spread within one
# person.
_CADENCE_SIGMA = 0.06


# The body's profile: five measurements of each row of each mask. A network costs far less on these than on pixels.


def measure_rows(masks: Tensor) -> Tensor:
    """(..., 44) rows of 0 and 1 -> (..., 5) in pixels: left edge, right edge, centroid, body width and gap width."""
    masks = masks.float()
    columns = torch.arange(1, WIDTH + 1, device=masks.device, dtype=masks.dtype)
    weighted_columns = masks * columns
    width, centre = masks.sum(-1), (WIDTH + 1) / 2
    left, right = centre - (masks * columns.flip(0)).amax(-1), weighted_columns.amax(-1) - centre
    centroid = weighted_columns.sum(-1) / width.clamp_min(1) - centre
    return torch.stack([left, right, centroid, width, right - left + 1 - width], -1) * (width > 0)[..., None]


def count_profile_channels(frames: int) -> int:
    return _MEASURE_COUNT * (frames + 1)


def describe_windows(windows: Tensor) -> Tensor:
    """(B, T, 64, 5, frames) measures -> (B, T, 64, channels) network inputs.

    The channels are the middle frame's measures, their change from row to row, and their change from frame to frame.
    People differ by fractions of a pixel, which training finds far sooner in differences than in positions.
    """
    current = windows[..., windows.shape[-1] // 2]
    slope = F.pad(current[:, :, 1:] - current[:, :, :-1], (0, 0, 0, 1))
    changes = torch.cat([slope, (windows[..., 1:] - windows[..., :-1]).flatten(3)], -1)
    return torch.cat([current / 8, changes.clamp(-_MAX_CHANGE, _MAX_CHANGE) / 2], -1)


# Measures the stride period and encodes it as an extra strip of the embedding.
# The period is the same from every view, and is longer than the network's temporal receptive field.


def estimate_stride_frames(masks: NDArray[np.uint8]) -> float | None:
    """The lag at which the legs repeat best, to a fraction of a frame. None if the range has no local minimum."""
    lags = range(MIN_STRIDE_FRAMES - 1, min(MAX_STRIDE_FRAMES + 1, len(masks) - _MIN_PAIRS) + 1)
    if len(lags) < 3:
        return None
    legs = np.packbits(masks[:, HEIGHT // 2 :]).view(np.uint64).reshape(len(masks), -1)
    changes = [measure_mean_change(legs, lag) for lag in lags]
    best_index = 1 + int(np.argmin(changes[1:-1]))
    before, minimum, after = changes[best_index - 1 : best_index + 2]
    if minimum >= min(before, after):
        return None
    # Refine the lag to the minimum of the parabola through these three points.
    return lags[best_index] + (before - after) / (before - 2 * minimum + after) / 2


def encode_cadence_strip(stride: float | None, dim: int) -> NDArray[np.float32]:
    """Encode a stride as a Gaussian bump of unit length, or as zeros if it is unknown.

    The distance between two bumps grows with the difference in stride and then levels off, which limits the penalty for
    a change of pace.
    """
    if stride is None:
        return np.zeros(dim, np.float32)
    bin_centres = np.linspace(
        np.log(MIN_STRIDE_FRAMES) - 2 * _CADENCE_SIGMA, np.log(MAX_STRIDE_FRAMES) + 2 * _CADENCE_SIGMA, dim
    )
    gaussian = np.exp(-(((bin_centres - np.log(stride)) / _CADENCE_SIGMA) ** 2) / 2)
    strip: NDArray[np.float32] = (gaussian / np.linalg.norm(gaussian)).astype(np.float32)
    return strip

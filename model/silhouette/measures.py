"""Measures of a walk's shape and motion. Lengths are in aligned pixels, in which the body is 64 tall."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.mask_format import COVERAGE_THRESHOLD, HEIGHT, WIDTH

Rows = NDArray[np.uint64]  # (T, 64): each row of each mask as the bits of one word
_DISC = (np.hypot(*np.ogrid[-2:3, -2:3]) <= 2.3).astype(np.uint8)


class Shape(NamedTuple):
    # Widths are averaged over all frames.
    head: float
    neck: float  # the narrowest row under the head
    width: float  # the mean of all rows
    taper: float  # the chest's width over the thighs'. The two bands swap places if the mask is upside down
    base: float  # the bottom row
    edges: float  # per row; a solid shape has 2


class GaitCycle(NamedTuple):
    swing: float  # how far the feet open and close; about 8 from the side, and 1 from the front
    foot_alternation: float  # how much the feet rise in turn within a step, ignoring slow sway
    cycles: tuple[float, ...]  # candidate lengths of the gait cycle, in frames; empty if none is detected


def pack_rows(masks: NDArray[np.uint8], threshold: int = COVERAGE_THRESHOLD) -> Rows:
    """Pack each row of each mask into the bits of one word. A pixel is set if its value is at least `threshold`."""
    # Pack the flat array, which is far faster than packing along an axis. Each pair of rows fills exactly 11 bytes.
    packed = np.append(np.packbits(masks >= threshold, bitorder="little"), np.zeros(8, np.uint8))
    rows = np.empty((len(masks) * HEIGHT // 2, 2), np.uint64)
    for parity in (0, 1):
        words = np.ndarray(len(rows), "<u8", packed, offset=5 * parity, strides=11)
        rows[:, parity] = words >> np.uint64(4 * parity) & np.uint64((1 << WIDTH) - 1)
    return rows.reshape(-1, HEIGHT)


def compute_areas(rows: Rows) -> NDArray[np.int64]:
    pixels: NDArray[np.int64] = np.bitwise_count(rows).sum(-1, dtype=np.int64)
    return pixels


def _count_pixels(rows: Rows) -> int:
    return int(np.bitwise_count(rows).sum(dtype=np.uint32))


def compute_upper_median(values: NDArray[np.generic]) -> float:
    """The upper median, at a tenth of the cost of numpy's on arrays this small."""
    return float(np.sort(values)[len(values) // 2])


def measure_shape(rows: Rows) -> Shape:
    widths = (np.bitwise_count(rows).sum(0) / len(rows)).tolist()
    return Shape(
        head=sum(widths[2:7]) / 5,
        neck=min(widths[6:13]),
        width=sum(widths) / HEIGHT,
        taper=sum(widths[14:26]) / max(sum(widths[38:50]), 1),
        base=widths[-1],
        edges=_count_pixels(rows ^ rows << np.uint64(1)) / rows.size,
    )


def measure_convexity(masks: NDArray[np.uint8]) -> float:
    """The median fraction of its convex hull that a mask fills: 1 for a box or an ellipse. Masks must be 0 or 1."""
    fill_ratios: list[float] = []
    for mask in _sample_frames(masks):
        if (points := cv2.findNonZero(mask)) is not None:
            hull = cv2.fillConvexPoly(np.zeros_like(mask), cv2.convexHull(points), 1)
            fill_ratios.append(len(points) / int(np.count_nonzero(hull)))
    return compute_upper_median(np.array(fill_ratios or [0]))


def measure_detail(masks: NDArray[np.uint8]) -> float:
    """The fraction of the area that lies in parts under 5 pixels across: hands, heels, toes, the corners of a hem."""
    stacked = np.pad(_sample_frames(masks), ((0, 0), (1, 1), (1, 1))).reshape(-1, WIDTH + 2)
    opened = cv2.morphologyEx(stacked, cv2.MORPH_OPEN, _DISC)
    return 1 - int(opened.sum()) / max(int(stacked.sum()), 1)


def _sample_frames(masks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """About eight frames, from across the walk."""
    return masks[:: max(len(masks) // 8, 1)]


def count_changed_pixels(rows: Rows, lag: int = 1) -> NDArray[np.int64]:
    """Pixels that differ between each frame and the one `lag` later."""
    return compute_areas(rows[lag:] ^ rows[:-lag])


def measure_discontinuity(rows: Rows) -> float:
    """The change between consecutive frames, relative to that between distant ones. Near 1 for shuffled frames."""
    distant_changes = np.concatenate([rows[lag:] ^ rows[:-lag] for lag in (5, 8, 11, 19)])
    return (
        compute_upper_median(count_changed_pixels(rows)) * len(distant_changes) / max(_count_pixels(distant_changes), 1)
        if len(distant_changes)
        else 0.0
    )


def measure_motion(rows: Rows, lag: int) -> float:
    """The fraction of these rows' area that moves within `lag` frames, beyond the flicker from frame to frame."""
    rows = np.ascontiguousarray(rows)
    return (measure_mean_change(rows, lag) - measure_mean_change(rows, 1)) * len(rows) / max(_count_pixels(rows), 1)


def measure_mean_change(rows: Rows, lag: int) -> float:
    """The mean of `count_changed_pixels`. The frames may be packed into words in any layout."""
    return _count_pixels(rows[lag:] ^ rows[:-lag]) / (len(rows) - lag)


def measure_periodicity(rows: Rows, max_lag: int) -> float:
    """How periodic the motion is, from 0 to 1, over lags of up to `max_lag` frames.

    The change between two frames grows with the lag between them. If the motion repeats, the change then falls again.
    The result is the largest such fall, as a fraction of the peak before it.
    """
    rows = np.ascontiguousarray(rows)
    change = np.array([measure_mean_change(rows, lag) for lag in range(1, min(len(rows) - 6, max_lag + 1))])
    peak = np.maximum.accumulate(change)
    return float(((peak - change) / np.maximum(peak, 1)).max(initial=0))


def estimate_gait_cycle(rows: Rows) -> GaitCycle:
    """Estimate the gait cycle from evenly spaced frames.

    It uses two signals: the spread of the feet, which peaks once a step when seen from the side, and their alternate
    lift, which shows from the front.
    """
    shins, feet = np.bitwise_or.reduce(rows[:, 50:62], axis=1), rows[:, 58:]
    spread = np.frexp(shins)[1] - np.frexp(shins & -shins)[1]
    lift = (2 * compute_areas(feet >> np.uint64(WIDTH // 2)) - compute_areas(feet)) / feet.shape[1]
    signals = np.array([spread, lift], np.float64)
    signals -= signals.mean(1, keepdims=True)
    energy = (signals**2).sum(1)
    fft_size = max(512, len(rows))
    min_bin = fft_size // 128
    power = np.abs(np.fft.rfft(signals, fft_size)[:, min_bin:]) ** 2
    power[0, :min_bin] = 0  # ignore spread periods of over 64 frames, which come from turning and not from steps
    spread_period, lift_period = (fft_size / (min_bin + power.argmax(1))).tolist()
    spread_power_ratio, lift_power_ratio = (2 * power.max(1) / np.maximum(len(rows) * energy, 1e-9)).tolist()
    swing = float(energy[0] / len(rows)) ** 0.5
    cycles: tuple[float, ...] = ()
    if swing < 2.5:
        cycles = (lift_period,) if lift_power_ratio > 0.4 else ()
    elif swing > 5 and spread_power_ratio > (0.7 if swing > 6.5 else 0.88):
        cycles = (2 * spread_period,)
    # In an oblique view one step looks wider than the other, so the period may be one step or two.
    elif spread_power_ratio > 0.45:
        cycles = (spread_period, 2 * spread_period)
    if cycles and min(cycles) > len(rows):  # a period longer than the walk is a trend, not a cycle
        cycles = ()
    step = min(12, (len(rows) - 1) // 3)
    tread = np.abs(lift[2 * step :] + lift[: len(rows) - 2 * step] - 2 * lift[step : len(rows) - step])
    return GaitCycle(swing, float(tread.sum()) / len(tread), cycles)

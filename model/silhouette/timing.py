"""Computes the time of each frame, from timestamps, a stated frame rate or the file's own clock."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaitdef.model.errors import WalkError
from gaitdef.model.silhouette.measures import Rows, estimate_gait_cycle, measure_discontinuity
from gaitdef.model.silhouette.walk import MODEL_FPS, Walk

SLOWEST_FPS, FASTEST_FPS = 5, 1000
_TYPICAL_CYCLE_FRAMES = 26  # frames for two steps, at 25 fps
_MAX_REORDER_DISTANCE = 16  # a codec may store a frame at most this many positions out of order
_BURST_SECONDS = 0.01  # seconds; frames closer than this, and far closer than usual, were timestamped in one burst


class FrameTiming(NamedTuple):
    frames: NDArray[np.float64]
    fps: float
    stated: bool  # the timing came from the caller or the file, and was not assumed


def interpolate_times(seconds: Sequence[float | None]) -> NDArray[np.float64] | None:
    """The file's frame times, with missing ones interpolated. None unless more than half of the frames have a time."""
    known = [index for index, time in enumerate(seconds) if time is not None]
    if 2 * len(known) <= len(seconds):
        return None
    return np.interp(np.arange(len(seconds)), known, [time for time in seconds if time is not None])


def resolve_timing(
    numbers: NDArray[np.float64],
    seconds: NDArray[np.float64] | None,
    fps: float | None,
    timestamps: Sequence[float] | None,
) -> FrameTiming:
    """Time the frames by the first available of: `timestamps`, `fps`, the file's own `seconds`, and 25 fps."""
    frames, rate = numbers, MODEL_FPS
    if timestamps is not None:
        if len(timestamps) != len(frames):
            raise WalkError(
                "invalid_rate", f"There are {len(timestamps)} timestamps for {len(frames)} frames. Give one per frame."
            )
        frames, rate = _convert_to_frame_numbers(np.asarray(timestamps, np.float64))
    elif fps is not None:
        rate = fps
    elif seconds is not None:
        frames, rate = _convert_to_frame_numbers(_spread_bursts(_sort_timestamps(seconds)))
    if not SLOWEST_FPS - 0.5 <= rate <= FASTEST_FPS:  # a camera set to 5 fps often delivers a little under that
        raise WalkError(
            "invalid_rate",
            f"A rate of {rate:g} frames a second is outside {SLOWEST_FPS} to {FASTEST_FPS}. "
            "Give the true rate as `fps`, or `timestamps` in seconds.",
        )
    return FrameTiming(frames, float(rate), not (fps is None and timestamps is None and seconds is None))


def _sort_timestamps(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Sort the frames' times. Decoders return frames in display order, but some files stamp them in storage order."""
    order = np.argsort(seconds, kind="stable")
    if np.abs(order - np.arange(len(order))).max() > _MAX_REORDER_DISTANCE:
        raise WalkError(
            "invalid_rate",
            f"The file's clock jumps back at frame {np.diff(seconds).argmin() + 2}, as when recordings are joined. "
            "Send each recording on its own, or give the rate as `fps`.",
        )
    return seconds[order]


def _spread_bursts(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Spread out frames that share a time, or nearly: a recorder may stamp them as they arrive, several at once."""
    steps = np.diff(seconds)
    in_burst = steps < min(_BURST_SECONDS, (seconds[-1] - seconds[0]) / len(seconds) / 4)
    if not in_burst.any():
        return seconds
    from scipy.optimize import isotonic_regression  # slow to load

    starts = np.flatnonzero(np.append(True, ~in_burst))
    sizes = np.diff(starts, append=len(seconds))
    median_interval = np.median(np.diff(seconds[starts]) / sizes[:-1])
    # Find the closest times in which each step in a burst lasts at least the median interval. Any time left between
    # frames is a gap.
    min_intervals = np.where(in_burst, median_interval, np.minimum(steps, median_interval))
    gaps = np.diff(isotonic_regression(seconds - np.append(0, min_intervals.cumsum())).x)
    # Remove gaps no longer than a neighbouring burst. They come from frames waiting for the rest of the burst, not from
    # lost frames.
    burst_delays = median_interval * (sizes.repeat(sizes) - 1)
    gaps[gaps <= np.maximum(burst_delays[:-1], burst_delays[1:])] = 0
    spread: NDArray[np.float64] = np.append(0, (min_intervals + gaps).cumsum())
    return spread


def _convert_to_frame_numbers(seconds: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    if not (np.abs(seconds) < 1e15).all() or (np.diff(seconds) < 1e-6).any():
        raise WalkError(
            "invalid_rate",
            "The frames' times do not rise. Give the rate as `fps`, or finite `timestamps` in seconds, in order.",
        )
    if len(seconds) < 2:
        return np.zeros(1), MODEL_FPS
    steps = np.diff(seconds)
    # Average the typical steps instead of taking their median, because files round their times.
    rate = round(float(1 / steps[steps < 1.5 * np.median(steps)].mean()), 3)
    return ((seconds - seconds[0]) * rate).round(2), rate


def correct_padded_timing(walk: Walk, rows: Rows) -> Walk:
    """Correct the timing of a walk that had repeated frames and no stated rate.

    There are two explanations for the repeats. If a slow camera was padded up to 25 fps, the frame numbers are right as
    they are. If 25 fps was padded up to a higher rate such as 60, the distinct frames should be renumbered
    consecutively. Choose whichever gives the more typical cadence.
    """
    if len(rows) < 2:
        return walk
    padding_ratio = float(walk.frames[-1] - walk.frames[0]) / (len(rows) - 1)
    cycles = np.array(estimate_gait_cycle(rows).cycles)
    as_numbered, as_distinct = (
        np.abs(np.log(cycles * k / _TYPICAL_CYCLE_FRAMES)).min(initial=9) for k in (padding_ratio, 1)
    )
    if len(cycles) == 1 or abs(as_numbered - as_distinct) > 0.3:
        padded_past_25 = as_distinct < as_numbered
    else:  # the cadence is inconclusive, so use smoothness: true 25 fps changes little from frame to frame
        padded_past_25 = measure_discontinuity(rows) < 0.5
    if not padded_past_25:
        return walk
    steps = np.diff(walk.frames)
    steps = np.where(steps <= np.ceil(padding_ratio), 1, np.round(steps / padding_ratio))  # keep real gaps, rescaled
    return Walk(walk.masks, np.append(0.0, steps.cumsum()), walk.fps)

"""Drops unusable frames, and checks that the rest show one person passing once."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gaitdef.model.errors import PassError, WalkError
from gaitdef.model.silhouette.align import Body
from gaitdef.model.silhouette.measures import Rows, compute_areas, compute_upper_median, count_changed_pixels
from gaitdef.model.silhouette.sequence import MaskSequence
from gaitdef.model.silhouette.walk import LONG_GAP, Walk

_MAX_SPEED = 2.0  # body heights a second, which is running speed
_MIN_RUN_SECONDS = 0.15  # seconds; an isolated run of frames that is shorter than this is dropped
_MIN_PASS_FRAMES = 10  # frames


def select_usable_frames(
    sequence: MaskSequence, rows: Rows, seconds: NDArray[np.float64], dropped: dict[int, str]
) -> NDArray[np.intp]:
    """Return the indices of the usable frames.

    The reason for dropping each other frame is added to `dropped`, by index, even if the walk is then refused.
    """
    kept = np.arange(len(rows))

    def drop_frames(reason: str, faulty: NDArray[np.bool_]) -> None:
        nonlocal kept
        if faulty.any():
            dropped.update(dict.fromkeys(kept[faulty].tolist(), reason))
            kept = kept[~faulty]

    def get_kept_bodies() -> list[Body]:
        return [body for index in kept.tolist() if sequence.bodies and (body := sequence.bodies[index])]

    areas = compute_areas(rows)
    drop_frames("unreadable", sequence.unreadable)
    drop_frames("blank", areas[kept] == 0)
    if not len(kept):
        raise PassError(
            "no_person",
            "Every frame is blank.",
            masks="Check the segmenter, and send masks that show the person.",
            video="Film the whole person, in good light.",
        )
    if sequence.bodies:
        has_second_person = np.array([body.has_second_person for body in get_kept_bodies()])
        drop_frames("second_figure", has_second_person)
        if has_second_person.mean() > 0.25:
            raise WalkError(
                "several_people",
                f"{has_second_person.sum()} of {len(has_second_person)} frames show a second figure. "
                "Send one person, clear of others.",
            )
        drop_frames("cut_by_edge", _flag_cut_frames(get_kept_bodies(), may_be_crops=not sequence.is_tracked))
        if not len(kept):
            raise WalkError(
                "body_cut_off", "The body touches the image's edge in every frame. Keep the whole person in view."
            )
        drop_frames("broken", _flag_height_outliers(get_kept_bodies(), seconds[kept]))
    median_area = compute_upper_median(areas[kept])
    drop_frames("misshapen", (areas[kept] < 0.5 * median_area) | (areas[kept] > 1.8 * median_area))
    drop_frames("repeated", _flag_repeats(rows[kept]))
    return kept


def _flag_cut_frames(bodies: list[Body], *, may_be_crops: bool) -> NDArray[np.bool_]:
    """Flag the frames in which the image's edge cuts the body."""
    boxes, sizes = np.array([body.box for body in bodies]), np.array([body.image[::-1] for body in bodies])
    starts, ends = boxes[:, :2] == 0, boxes[:, 2:] == sizes
    # Flag nothing if the frames are cropped to the person, since those touch their edges by design. Tight crops span
    # the whole image. A detector's crops have loose margins, but change size from frame to frame.
    is_tight = (starts & ends).any(1).mean() > 0.5
    is_detected = (sizes[1:] != sizes[:-1]).any(1).sum() > len(sizes) / 4
    if may_be_crops and (is_tight or is_detected):
        return np.zeros(len(bodies), np.bool_)
    touching: NDArray[np.bool_] = np.logical_or.reduce(starts | ends, axis=1)
    return touching


def _flag_height_outliers(bodies: list[Body], seconds: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Flag frames whose height differs from their neighbours'.

    A lost head or an attached shadow changes the height suddenly, whereas distance from the camera changes it slowly.
    """
    heights = np.array([body.box.height for body in bodies])
    # The median of the frames within 0.3 s, but of no more than 7 and no fewer than 2 on each side.
    radius = min(max(round(0.3 / compute_upper_median(np.diff(seconds))), 2), 7) if len(seconds) > 1 else 0
    local_medians = np.sort(sliding_window_view(np.pad(heights, radius, mode="symmetric"), 2 * radius + 1))[:, radius]
    is_outlier: NDArray[np.bool_] = np.abs(heights / local_medians - 1) > 0.12
    return is_outlier & ~is_outlier.all()


def _flag_repeats(rows: Rows) -> NDArray[np.bool_]:
    """Flag the frames that repeat the one before."""
    changed_pixels = count_changed_pixels(rows)
    repeated: NDArray[np.bool_] = changed_pixels == 0
    if len(changed_pixels):
        # In lossy video, repeated frames differ slightly. Count near-repeats only if they make up over 10% of frames.
        near_repeats = changed_pixels <= 0.08 * np.sort(changed_pixels)[len(changed_pixels) * 9 // 10]
        repeated = near_repeats if near_repeats.mean() > 0.1 else repeated
    return np.append(False, repeated)


def find_isolated_frames(walk: Walk) -> NDArray[np.bool_]:
    """Flag frames in runs that are too short to show movement and are separated from the rest by long gaps."""
    run = np.append(0, np.cumsum(np.diff(walk.frames) > LONG_GAP * walk.fps))
    lengths = np.bincount(run)
    ends = lengths.cumsum()
    seconds = (walk.frames[ends - 1] - walk.frames[ends - lengths]) / walk.fps
    stray: NDArray[np.bool_] = (seconds[run] < _MIN_RUN_SECONDS) & (run != lengths.argmax())
    return stray


def check_one_pass(bodies: list[Body], seconds: NDArray[np.float64]) -> None:
    """Refuse a sequence from a fixed camera that holds more than one pass.

    A second pass shows as a sudden jump in position or size, or as the person turning back after a gap in time.
    """
    if len(bodies) < 2 * _MIN_PASS_FRAMES or len({body.image for body in bodies}) > 1:
        return
    boxes = np.array([body.box for body in bodies], np.float64)
    centres, heights = (boxes[:, 0] + boxes[:, 2]) / 2, boxes[:, 3] - boxes[:, 1]
    max_heights, intervals = np.maximum(heights[:-1], heights[1:]), np.diff(seconds)
    jumps = np.abs(np.diff(centres)) / max_heights > 0.5 + _MAX_SPEED * intervals
    jumps |= np.abs(np.diff(heights)) / max_heights > 0.3 + 0.5 * intervals
    window = _MIN_PASS_FRAMES
    for index in np.flatnonzero(jumps | (intervals > 0.5)).tolist():
        if window <= index + 1 <= len(bodies) - window:
            before, after = (
                centres[index + 1 - window : index + 1] / max_heights[index],
                centres[index + 1 : index + 1 + window] / max_heights[index],
            )
            shift_before, shift_after, shift_in_gap = (
                before[-1] - before[0],
                after[-1] - after[0],
                after[0] - before[-1],
            )
            returned = abs(shift_before) > 0.08 and (
                shift_before * shift_after < -0.006 or np.sign(shift_before) * shift_in_gap < -0.5
            )
            # A jump counts only if the person stays at the new position or size. One stray frame jumps out and back.
            jump_persists = abs(np.median(after) - np.median(before)) > 0.8 or (
                abs(
                    np.median(heights[index + 1 : index + 1 + window])
                    - np.median(heights[index + 1 - window : index + 1])
                )
                > 0.3 * max_heights[index]
            )
            if jump_persists if jumps[index] else returned:
                raise WalkError(
                    "several_walks",
                    f"After {seconds[index] - seconds[0]:.1f} s the figure starts again elsewhere, so this looks like "
                    "several walks. Send each pass on its own.",
                )

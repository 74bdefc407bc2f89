"""Refuses walks that do not show a walking person, or are too short or too small. No rule judges a person's build.

How much identity a walk carries is measured later, from its embedding: see `gallery.scoring.calibration`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gaitdef.model.errors import PassError, Purpose, WalkError
from gaitdef.model.mask_format import COVERAGE_THRESHOLD, HEIGHT
from gaitdef.model.silhouette.measures import (
    GaitCycle,
    Rows,
    Shape,
    estimate_gait_cycle,
    measure_convexity,
    measure_detail,
    measure_discontinuity,
    measure_motion,
    measure_periodicity,
    measure_shape,
    pack_rows,
)
from gaitdef.model.silhouette.walk import MODEL_FPS, Masks, Walk

CYCLE_RANGE = (18.0, 75.0)  # the plausible gait cycle (two steps) in frames at 25 fps: 167 to 40 steps a minute
_SHOES, _FEET, _LEGS = np.s_[:, 60:], np.s_[:, 54:], np.s_[:, 44:62]
_WAIST_UP, _SHOULDERS_UP = np.s_[:, :32], np.s_[:, :18]
_HALF_STEPS = (7, 12)  # frames in half a step, at a normal pace and at a slow one
_MIN_LEG_MOTION = 0.19  # legs that move less than this fraction of their area in half a step are standing still
# Legs whose `measure_motion` exceeds the upper body's by this much count as walking, with no test for periodicity.
_STRIDE_MOTION_MARGIN = 0.3
_MIN_RECURRENCE = 0.14  # the minimum `measure_periodicity` that counts as regular steps
_MIN_MEAN_WIDTH = HEIGHT / 12  # 14 cm of a person 1.7 m tall: less than anyone's mean width, even from the side
_MIN_DETAIL = 0.006  # people of any build have about twice this `measure_detail`, or more
# The head and base widths, in aligned pixels, above which the legs count as hidden. See `_check_body_shape`.
_TRUNCATED_HEAD_WIDTH, _TRUNCATED_BASE_WIDTH = 11.5, 18
_MAX_JUMPINESS = 0.72  # above this `measure_discontinuity`, frames appear to be out of order
_MAX_CONVEXITY = 0.97  # a neck or a gap between the feet keeps a person's `measure_convexity` under this
_MAX_EDGES_PER_ROW = 4  # in an average row; a solid shape has 2
_RECORDING_ADVICE = "Film the whole person upright, in good light and clear of other people."


class WalkMinimum(NamedTuple):
    seconds: float  # of walking
    height: int  # in the image's own pixels


MINIMUMS: dict[Purpose, WalkMinimum] = {"identify": WalkMinimum(0.96, 40), "enrol": WalkMinimum(1.2, 56)}


def check_size(height: float, purpose: Purpose) -> None:
    min_height = MINIMUMS[purpose].height
    if height < min_height:
        raise PassError(
            "person_too_small",
            f"The person is {height:.0f} pixels tall, and it takes {min_height} to {purpose}.",
            masks="Move the camera closer, or send the masks at full resolution.",
            video="Move the camera closer, or zoom in.",
        )


def check_walk(walk: Walk, purpose: Purpose) -> None:
    """Raise `WalkError` if the walk's shape, length or motion is unusable.

    Its clip lets every frame rate be judged alike, and its `dropped` counts let the error name the cause.
    """
    rows, distinct = pack_rows(walk.clip().masks, 1), len({frame.tobytes() for frame in pack_rows(walk.masks)})
    shape = measure_shape(rows)
    # Count the last frame as one camera interval, which for a slow camera is longer than one frame of the clip.
    seconds = ((len(rows) - 1) / MODEL_FPS + walk.interval()) * distinct / len(walk.masks)
    is_short = round(seconds, 2) < MINIMUMS[purpose].seconds
    if distinct > 1 and (not is_short or walk.dropped.get("repeated")):
        _check_body_shape((walk.masks >= COVERAGE_THRESHOLD).view(np.uint8), shape)
    if is_short:
        raise _build_too_short_error(distinct, seconds, purpose, walk.dropped)
    _check_motion(rows, shape, estimate_gait_cycle(rows), is_interpolated=len(rows) > 1.25 * len(walk.masks))


def _build_too_short_error(distinct: int, seconds: float, purpose: Purpose, dropped: Mapping[str, int]) -> WalkError:
    if dropped.get("cut_by_edge", 0) > distinct:
        return WalkError(
            "body_cut_off",
            f"The body is cut by the image's edge in {dropped['cut_by_edge']} frames, which leaves too few. "
            "Keep the whole person in view.",
        )
    if dropped.get("repeated", 0) > 10 * distinct:
        return _build_standing_error()
    summary = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in dropped.items())
    return PassError(
        "too_few_frames",
        f"The {distinct} distinct usable frames{f' (dropped: {summary})' if summary else ''} show {seconds:.2f} s of "
        f"walking, and it takes {MINIMUMS[purpose].seconds} s to {purpose}. Send a longer walk: three seconds is good.",
        masks="If the camera is slower than 25 frames a second, give its rate as `fps`.",
        video="Keep the whole person in view for all of it.",
    )


def _check_body_shape(masks: Masks, shape: Shape) -> None:
    """Check that the shape is a whole person. `masks` must be original frames, as interpolated ones are smoother."""
    if shape.edges > _MAX_EDGES_PER_ROW or measure_convexity(masks) > _MAX_CONVEXITY:
        raise PassError(
            "not_a_person",
            "The shapes are not a whole, upright person.",
            masks="Send silhouettes, not boxes, outlines or photographs.",
            video=_RECORDING_ADVICE,
        )
    if shape.width < _MIN_MEAN_WIDTH:
        raise PassError(
            "masks_too_thin",
            "The shapes are slivers, thinner than anyone's body.",
            masks="Check that the segmenter outlines the whole person.",
            video=_RECORDING_ADVICE,
        )
    # An upper body scaled to full height has both a huge head and a wide bottom row. A robe has only the wide row.
    if shape.head > _TRUNCATED_HEAD_WIDTH and shape.base > _TRUNCATED_BASE_WIDTH:
        raise WalkError("body_cut_off", "The legs are hidden. Keep the whole person in view.")
    if measure_detail(masks) < _MIN_DETAIL:
        raise PassError(
            "masks_too_thick",
            "The shapes are so swollen that no hand, heel or toe shows.",
            masks="Turn down the segmenter's dilation or blur.",
            video="Film from closer, in focus and in better light.",
        )


def _check_motion(rows: Rows, shape: Shape, rhythm: GaitCycle, *, is_interpolated: bool) -> None:
    """Check that the motion is walking.

    `is_interpolated` says that the camera was slow, so larger changes from frame to frame are expected.
    """
    legs, upper_body, top = (
        max(measure_motion(rows[part], lag) for lag in _HALF_STEPS) for part in (_LEGS, _WAIST_UP, _SHOULDERS_UP)
    )
    # If the legs barely open, they are seen from the front or hidden by a robe or a stick. When they are hidden, the
    # detected period is one step and not two, so accept twice that period too.
    cycles = [*rhythm.cycles, *(2 * cycle for cycle in rhythm.cycles if rhythm.swing < 2.5)]
    has_valid_cadence = any(CYCLE_RANGE[0] <= cycle <= CYCLE_RANGE[1] for cycle in cycles)
    is_discontinuous = measure_discontinuity(rows) > _MAX_JUMPINESS
    if not is_discontinuous and _is_upside_down(shape, top - max(legs, 0)):
        raise PassError(
            "not_a_person",
            "The top of the shape moves more than its legs.",
            masks="Send upright silhouettes.",
            video="Check that the video plays the right way up, and that the legs stand out from the background.",
        )
    if rhythm.swing < (0.8 if is_discontinuous else 2.5) and _is_standing(rows, rhythm):
        raise _build_standing_error()
    if rhythm.cycles and not has_valid_cadence:
        raise WalkError(
            "implausible_cadence",
            f"At this frame rate the person takes {120 * MODEL_FPS / rhythm.cycles[-1]:.0f} steps a minute, which "
            "is not walking. Give the true rate as `fps`, or `timestamps`.",
        )
    if is_discontinuous and not (is_interpolated and has_valid_cadence):
        raise PassError(
            "frames_out_of_order",
            "Each frame differs too much from the next.",
            masks="Number the frames in the order that they were filmed; if they are in order and the camera is "
            "slow, give its rate as `fps`.",
            video=f"{_RECORDING_ADVICE} If the video plays too fast, give its true rate as `fps`.",
        )
    # Reject scenery that shakes or flickers: it moves as much at the top as at the bottom, and is not periodic.
    if (
        legs - upper_body < _STRIDE_MOTION_MARGIN
        and measure_periodicity(rows[_FEET], round(CYCLE_RANGE[1])) < _MIN_RECURRENCE
    ):
        raise WalkError(
            "not_walking", "The shape moves, but takes no regular steps. Send a few seconds of a person walking."
        )


def _is_upside_down(shape: Shape, top_motion_excess: float) -> bool:
    """Whether the top moves more than the legs, and the shape also looks inverted.

    Motion alone is not enough, because a flickering head can also move more than the legs. So the shape must also have
    no neck, or be narrower at the chest than at the thighs.
    """
    return (shape.neck > 6.5 and top_motion_excess > 0.25) or (shape.taper < 0.85 and top_motion_excess > 0.1)


def _is_standing(rows: Rows, rhythm: GaitCycle) -> bool:
    """Whether the person is standing still.

    The feet's rise and fall counts as motion, because legs seen from the front change little. So does the motion of the
    shoes alone, which are all that a robe shows.
    """
    legs, shoes = (measure_motion(rows[part], _HALF_STEPS[0]) for part in (_LEGS, _SHOES))
    return max(legs, shoes / 2, 0) + 0.04 * rhythm.foot_alternation < _MIN_LEG_MOTION


def _build_standing_error() -> WalkError:
    return WalkError("not_walking", "The legs hardly move. Send a few seconds of the person walking.")

"""A tracklet: one person's detections, for as long as the tracker is certain that they are the same person."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.signal import find_peaks

from gaitdef.model.mask_format import COVERAGE_THRESHOLD
from gaitdef.model.silhouette.checks import MINIMUMS
from gaitdef.model.video.segmenter import (
    OTHER_CLOTHES,
    SAME_CLOTHES,
    BodyPosition,
    Colours,
    PersonDetection,
    compute_colour_distance,
)

# Body heights between a person's predicted and detected positions. It grows with the time since they were last seen,
# and starts under the width of a trunk, so that a tracklet cannot step to a companion.
_MIN_OFFSET, _OFFSET_PER_SECOND, _MAX_OFFSET = 0.2, 0.75, 0.35
# Between the predicted and detected heights. A silhouette that grows faster has usually absorbed a second person.
_MAX_HEIGHT_RATIO = 1.16
_UNCERTAIN_SECONDS = 0.25  # before a person is lost, in which their silhouette was probably wrong already
_COLOUR_MARGIN = 2  # after a crossing, a person must be this many times nearer to their own colours than to the other's
_STILL_INTERVAL = 0.4  # seconds between the detections that keep their `still`
_SPEED_TAU, _HEIGHT_TAU, _COLOUR_TAU = 0.15, 0.2, 0.4  # the time constants of the running estimates, in seconds
# The most seconds between two segmentations of someone whose silhouettes cannot be used yet, which keeps to the lowest
# frame rate that the checks accept; and of someone whose track has been reported.
_UNUSABLE_INTERVAL, _REPORTED_INTERVAL = 0.21, 0.34
_MIN_STEP_CHANGE = 0.12  # half of `_MIN_LEG_MOTION`, so that no frame of a pass is skipped

MAX_JOIN_SECONDS = 1.6  # between the end of a tracklet and the start of one that may continue it
_TRAJECTORY_SECONDS = 0.8  # on each side of that gap, from which the two are compared
_MAX_JOIN_OFFSET, _MAX_JOIN_SPEED_CHANGE, _MAX_JOIN_HEIGHT_RATIO = 0.4, 0.4, 1.3  # the first two in body heights
_MAX_SPEED = 1.5  # body heights a second, within which another person could have reached either end of a gap

_LEG_ROWS = np.s_[44:]
_HALF_STEP_SECONDS = 0.3
_MIN_LEG_MOTION = 0.25  # legs whose silhouette changes by less than this fraction in half a step are not walking
_MAX_STANDING_SECONDS = 1.3  # within one pass. Passing behind someone takes less
_MIN_TURN_DISTANCE = 0.75  # body heights that a person must come back for it to count as a turn
_TARGET_PASS_SECONDS = 12  # a long walk is split, because the embeddings of very different lengths lie far apart
_MIN_PASS_SECONDS = 0.4  # a shorter pass is not reported


class _Trajectory(NamedTuple):
    seconds: float
    position: BodyPosition  # at `seconds`
    speed: NDArray[np.float64]  # pixels a second, in x and y
    colours: Colours

    def predict_position(self, seconds: float) -> BodyPosition:
        dx, dy = (self.speed * (seconds - self.seconds)).tolist()
        return BodyPosition(self.position.x + dx, self.position.y + dy, self.position.height)


class Tracklet:
    """It works in either direction of time."""

    def __init__(self, first: PersonDetection) -> None:
        self.detections = {first.frame_index: first}  # in no order
        self.uncertain_frames: set[int] = set()  # in which the silhouette may include part of someone else
        self.split_frames: list[int] = []  # at which the tracklet may have switched to another person
        self.crossed: set[Tracklet] = set()  # those that it has intersected since its latest detection
        self.colours: Colours = first.colours
        self.last_seconds, self.is_lost = first.seconds, False
        self.is_reported = False  # its track has been returned, so only its position is still needed
        self.is_joinable = True  # its person may still be in view after it ends
        self._position, self._speed = first.position, np.zeros(2)
        self._leg_reference, self._last_step_seconds = first, first.seconds

    @property
    def first(self) -> PersonDetection:
        return self.detections[min(self.detections)]

    @property
    def max_interval(self) -> float:
        """The seconds that may pass between two segmentations without changing the result. 0 means every frame."""
        if self.is_reported:
            return _REPORTED_INTERVAL
        is_standing = self.last_seconds - self._last_step_seconds > _MAX_STANDING_SECONDS
        return _UNUSABLE_INTERVAL if is_standing or self._position.height < MINIMUMS["identify"].height else 0

    def predict_position(self, seconds: float) -> BodyPosition:
        return _Trajectory(self.last_seconds, self._position, self._speed, self.colours).predict_position(seconds)

    def accepts(self, detection: PersonDetection) -> bool:
        """Whether `detection` is certainly of the same person."""
        predicted, actual = self.predict_position(detection.seconds), detection.position
        distance = compute_colour_distance(detection.colours, self.colours)
        other_distances = (compute_colour_distance(detection.colours, other.colours) for other in self.crossed)
        max_offset = min(_MIN_OFFSET + _OFFSET_PER_SECOND * abs(detection.seconds - self.last_seconds), _MAX_OFFSET)
        return (
            predicted.measure_offset(actual) < max_offset
            and 1 / _MAX_HEIGHT_RATIO < actual.height / predicted.height < _MAX_HEIGHT_RATIO
            # Someone who was out of sight could have been replaced, so the limit is stricter.
            and distance < (SAME_CLOTHES if self.is_lost and not self.crossed else OTHER_CLOTHES)
            and all(_COLOUR_MARGIN * distance < other_distance for other_distance in other_distances)
        )

    @property
    def is_confusable(self) -> bool:
        """Whether it has just crossed someone in the same clothes. After a crossing, only clothes identify people."""
        return any(compute_colour_distance(self.colours, other.colours) < SAME_CLOTHES for other in self.crossed)

    def resembles(self, other: Tracklet) -> bool:
        """Whether `accepts` could miss a switch from one of these people to the other."""
        return compute_colour_distance(self.colours, other.colours) < _COLOUR_MARGIN * OTHER_CLOTHES

    def add_detection(self, detection: PersonDetection) -> None:
        elapsed, actual = detection.seconds - self.last_seconds, detection.position

        def get_weight(tau: float) -> float:
            return 1 - math.exp(-abs(elapsed) / tau)

        self._speed += get_weight(_SPEED_TAU) * (np.subtract(actual[:2], self._position[:2]) / elapsed - self._speed)
        height = self._position.height + get_weight(_HEIGHT_TAU) * (actual.height - self._position.height)
        self._position = actual._replace(height=height)
        self.colours = self.colours + get_weight(_COLOUR_TAU) * (detection.colours - self.colours)
        if abs(detection.seconds - self._leg_reference.seconds) >= _HALF_STEP_SECONDS / 2:
            legs, earlier_legs = _get_legs(detection), _get_legs(self._leg_reference)
            if (legs ^ earlier_legs).sum() > _MIN_STEP_CHANGE * legs.sum():
                self._last_step_seconds = detection.seconds
            self._leg_reference = detection
        if detection.seconds // _STILL_INTERVAL == self.last_seconds // _STILL_INTERVAL:
            detection = replace(detection, still=None)
        self.last_seconds, self.is_lost, self.crossed = detection.seconds, False, set()
        self.detections[detection.frame_index] = detection

    def mark_stationary(self, seconds: float) -> None:
        self.last_seconds, self._speed = seconds, np.zeros(2)

    def mark_latest_uncertain(self, seconds: float = _UNCERTAIN_SECONDS) -> None:
        self.uncertain_frames.update(
            index
            for index, detection in self.detections.items()
            if abs(detection.seconds - self.last_seconds) < seconds
        )

    def get_certain_runs(self, until_seconds: float) -> list[list[PersonDetection]]:
        """The certain detections before `until_seconds`, in order, and split wherever the person may have changed."""
        indices = sorted(self.detections.keys() - self.uncertain_frames)
        earlier = (index for index in indices if self.detections[index].seconds < until_seconds)
        runs = groupby(earlier, lambda index: sum(split < index for split in self.split_frames))
        return [[self.detections[index] for index in run] for _, run in runs]

    def discard_before(self, seconds: float) -> None:
        """Bounds the memory of a person who stays in view. The latest detection is always kept."""
        for index in [index for index in sorted(self.detections)[:-1] if self.detections[index].seconds < seconds]:
            del self.detections[index]
            self.uncertain_frames.discard(index)

    def copy_for_backtracking(self) -> Tracklet:
        """A tracklet to run backwards from this new one. It shares this one's `detections`."""
        backward = copy.copy(self)
        backward._speed = np.zeros(2)
        return backward

    def estimate_speed(self) -> None:
        """Sets the speed of a new tracklet from the detections that backtracking has added."""
        self._speed = self._fit_trajectory(self.last_seconds).speed

    def find_successor(self, others: Sequence[Tracklet]) -> Tracklet | None:
        """The one of `others` that certainly continues this ended tracklet.

        Its position, speed, height and clothes must agree. No one else in similar clothes may have appeared or
        disappeared nearby, because the two could then be exchanged.
        """
        later = [other for other in others if self._could_precede(other)]
        if not self.is_joinable or self.is_confusable or len(later) != 1:
            return None
        [successor] = later
        if any(other._could_precede(successor) for other in others):
            return None
        before, after = self._fit_trajectory(self.last_seconds), successor._fit_trajectory(successor.first.seconds)
        expected, actual = (item.predict_position((before.seconds + after.seconds) / 2) for item in (before, after))
        is_same_person = (
            expected.measure_offset(actual) < _MAX_JOIN_OFFSET
            and math.dist(before.speed, after.speed) < _MAX_JOIN_SPEED_CHANGE * expected.height
            and 1 / _MAX_JOIN_HEIGHT_RATIO < actual.height / expected.height < _MAX_JOIN_HEIGHT_RATIO
            and compute_colour_distance(before.colours, after.colours) < SAME_CLOTHES
        )
        return successor if is_same_person else None

    def prepend(self, earlier: Tracklet) -> None:
        self.detections |= earlier.detections
        self.uncertain_frames |= earlier.uncertain_frames
        self.split_frames += earlier.split_frames
        self.is_reported |= earlier.is_reported

    def _could_precede(self, later: Tracklet) -> bool:
        """Whether nothing rules out that `later` is the same person, a moment afterwards."""
        first = later.first
        gap_seconds = first.seconds - self.last_seconds
        return (
            0 < gap_seconds <= MAX_JOIN_SECONDS
            and self._position.measure_offset(first.position) < _MAX_JOIN_OFFSET + _MAX_SPEED * gap_seconds
            and compute_colour_distance(self.colours, later._fit_trajectory(first.seconds).colours) < OTHER_CLOTHES
        )

    def _fit_trajectory(self, seconds: float) -> _Trajectory:
        """A straight line through the detections that are nearest in time to `seconds`."""
        distances = {index: abs(detection.seconds - seconds) for index, detection in self.detections.items()}
        max_distance = min(distances.values()) + _TRAJECTORY_SECONDS
        nearby = [self.detections[index] for index, distance in distances.items() if distance < max_distance]
        times, positions = np.array([item.seconds for item in nearby]), np.array([item.position for item in nearby])
        speed = np.linalg.lstsq((times - times.mean())[:, None], positions[:, :2] - positions[0, :2])[0][0]
        colours = np.median([detection.colours for detection in nearby], axis=0)
        return _Trajectory(float(times.mean()), BodyPosition(*positions.mean(0).tolist()), speed, colours)


def _get_legs(detection: PersonDetection) -> NDArray[np.bool_]:
    return detection.body.mask[_LEG_ROWS] >= COVERAGE_THRESHOLD


def split_into_passes(detections: list[PersonDetection]) -> list[list[PersonDetection]]:
    """Splits where the person stands, is long out of sight, or turns back.

    If they never seem to walk, all of `detections` are one pass, for the checks to refuse.
    """
    seconds = np.array([detection.seconds for detection in detections])
    walking = np.flatnonzero(_measure_leg_motion(detections, seconds) > _MIN_LEG_MOTION)
    stops = np.flatnonzero(np.diff(seconds[walking]) > _MAX_STANDING_SECONDS) + 1

    def iter_spans() -> Iterator[tuple[int, int]]:
        for run in filter(len, np.split(walking, stops)):
            first, last = int(run[0]), int(run[-1]) + 1
            for start, end in pairwise([first, *(first + turn for turn in _find_turns(detections[first:last])), last]):
                count = max(round((seconds[end - 1] - seconds[start]) / _TARGET_PASS_SECONDS), 1)
                yield from pairwise(np.linspace(start, end, count + 1).astype(int).tolist())

    def is_long_enough(span: tuple[int, int]) -> bool:
        return bool(seconds[span[1] - 1] - seconds[span[0]] >= _MIN_PASS_SECONDS)

    spans = list(filter(is_long_enough, iter_spans())) or filter(is_long_enough, [(0, len(detections))])
    return [detections[start:end] for start, end in spans]


def _measure_leg_motion(detections: list[PersonDetection], seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each detection, how far the legs differ from half a step earlier or later, averaged over about a step.

    It is measured on aligned masks, so the camera's own movement does not count.
    """
    legs = np.array(list(map(_get_legs, detections)))
    earlier = seconds.searchsorted(seconds - _HALF_STEP_SECONDS)
    later = seconds.searchsorted(seconds + _HALF_STEP_SECONDS, "right") - 1
    change = np.maximum((legs ^ legs[earlier]).sum((1, 2)), (legs ^ legs[later]).sum((1, 2)))
    totals = np.append(0, np.cumsum(change / np.maximum(legs.sum((1, 2)), 1)))
    mean: NDArray[np.float64] = (totals[later + 1] - totals[earlier]) / (later + 1 - earlier)
    return mean


def _find_turns(detections: list[PersonDetection]) -> list[int]:
    """A walk is mirrored as a whole to face one way, so each direction needs a pass of its own."""
    x, _, heights = np.array([detection.position for detection in detections]).T
    prominence = _MIN_TURN_DISTANCE * np.median(heights)
    return sorted(index for sign in (1, -1) for index in find_peaks(sign * x, prominence=prominence)[0].tolist())

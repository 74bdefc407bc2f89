"""The online tracker: frames in, tracklets out.

A tracklet that switched person would give a wrong name, so wherever the tracker is uncertain it starts a new one.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import combinations

import torch

from gaitdef.model.concurrency import checkpoint
from gaitdef.model.decode.source import Frame
from gaitdef.model.video.models import Networks
from gaitdef.model.video.scheduler import (
    LAG_SECONDS,
    MAX_INTERVAL,
    MIN_PERSON_HEIGHT,
    DetectionScheduler,
    Motion,
    MotionDetector,
    detect_people,
)
from gaitdef.model.video.segmenter import BodyPosition, PersonDetection, segment_person
from gaitdef.model.video.tracklet import MAX_JOIN_SECONDS, Tracklet

HISTORY_SECONDS, _HISTORY_BYTES = 2.2, 256 << 20  # of frames that are kept for backtracking
# The fraction of a silhouette that lies on another, above which one hides the other, and above which both are one body.
# The first allows for companions whose hands or feet overlap.
_MIN_OCCLUSION, _MIN_DUPLICATE_OVERLAP = 0.1, 0.5
_MIN_HEIGHT_RATIO = 0.6  # a shorter silhouette on a person's own is a part of them
_MAX_LOOKAHEAD_SECONDS = 0.21  # from a person's latest detection to a frame whose crop is placed in advance
_MAX_MISS_SECONDS = 0.21  # for which the segmenter may fail while backtracking
_MAX_LOST_SECONDS = 1.2  # for which a person may be hidden and keep their tracklet


@dataclass(frozen=True)
class FrameState:
    frame: Frame
    motion: Motion
    interval: float  # seconds since the previous frame
    futures: dict[Tracklet, Future[PersonDetection | None]] = field(default_factory=dict)
    positions: dict[Tracklet, BodyPosition] = field(default_factory=dict)  # of those who were seen in it
    crossings: list[BodyPosition] = field(default_factory=list)  # where people were passing each other, unsegmented

    def get_detections(self) -> dict[Tracklet, PersonDetection]:
        index = self.frame.index
        return {tracklet: tracklet.detections[index] for tracklet in self.positions if index in tracklet.detections}

    def add_detection(self, tracklet: Tracklet, detection: PersonDetection) -> None:
        for other, other_detection in self.get_detections().items():
            if detection.measure_overlap(other_detection) > _MIN_OCCLUSION:
                tracklet.uncertain_frames.add(self.frame.index)
                other.uncertain_frames.add(self.frame.index)
        self.positions[tracklet] = detection.position

    def is_stationary(self, tracklet: Tracklet, position: BodyPosition) -> bool:
        return not tracklet.is_lost and not self.motion.is_within(position.to_box(0.6, 1))

    def can_skip(self, tracklet: Tracklet) -> bool:
        """Whether segmenting the next frame would be soon enough for `tracklet`."""
        return self.frame.seconds + self.interval - tracklet.last_seconds <= tracklet.max_interval


class Tracker:
    """It runs one frame behind its input, so that threads segment two frames at once while the next is decoded."""

    def __init__(self, networks: Networks) -> None:
        self._detector, self._segmenter = networks
        self._threads = ThreadPoolExecutor(torch.get_num_threads(), "segment")
        self.crop_count = 0  # how many have been segmented
        self._motion_detector, self._scheduler = MotionDetector(), DetectionScheduler()
        self._pending: FrameState | None = None
        self._history: deque[FrameState] = deque()
        self.active: list[Tracklet] = []
        self._ended: deque[Tracklet] = deque()  # those that a new tracklet may still cross or continue
        self.is_idle: bool = True  # no one is being tracked, and nothing that could be a person has just moved

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def update(self, frame: Frame) -> list[Tracklet]:
        """Takes the next frame, and returns the tracklets that are now complete."""
        previous = self._pending
        interval = frame.seconds - previous.frame.seconds if previous else 0
        # While the scene is idle, most frames are only kept for backtracking, and their pixels are never read.
        if previous and self.is_idle and frame.seconds - previous.motion.seconds < LAG_SECONDS:
            self._pending = state = FrameState(frame, previous.motion, interval)
        else:
            self._pending = state = FrameState(frame, self._motion_detector.update(frame), interval)
        for tracklet in self.active:
            position = tracklet.predict_position(frame.seconds)
            is_predictable = not tracklet.is_lost and frame.seconds - tracklet.last_seconds <= _MAX_LOOKAHEAD_SECONDS
            if is_predictable and not tracklet.max_interval and not state.is_stationary(tracklet, position):
                state.futures[tracklet] = self._submit_crop(frame, position)
        if previous:
            self._process_frame(previous)
        return self._release_tracklets(frame.seconds)

    def reset(self) -> list[Tracklet]:
        """Clears all state, as when the video ends or pauses, and returns the remaining tracklets."""
        if self._pending:
            self._process_frame(self._pending)
        remaining = []
        while self._ended:
            remaining += self._release_oldest()
        remaining += self.active
        self._motion_detector, self._scheduler = MotionDetector(), DetectionScheduler()
        self._pending, self._history, self.active, self.is_idle = None, deque(), [], True
        return remaining

    def _process_frame(self, state: FrameState) -> None:
        frame = state.frame
        self._history.append(state)
        max_frames = 1 + _HISTORY_BYTES // frame.byte_count
        while self._history[0].frame.seconds < frame.seconds - HISTORY_SECONDS or len(self._history) > max_frames:
            self._history.popleft()
        if state.motion.seconds != frame.seconds and not self.active:
            return
        self._update_active(state)
        if crops := self._scheduler.select_crops(frame, state.motion, list(self._predict_visible(frame).values())):
            futures = [self._threads.submit(detect_people, self._detector, frame, crop) for crop in crops]
            boxes = [box for found in _wait_for_results(futures) for box in found]
            # In a group, the detector often finds only the most prominent people.
            boxes += [body for body in self._scheduler.moving_bodies if not any(map(body.intersects, boxes))]
            detections = self._segment_boxes(state, boxes)
            self._end_merged(state, detections)
            self._scheduler.record_result(found_person=self._start_tracklets(state, detections))
        self.is_idle = not (
            self.active or any(box.height >= MIN_PERSON_HEIGHT for box in state.motion.find_regions([]))
        )

    def _release_tracklets(self, seconds: float) -> list[Tracklet]:
        """An ended tracklet waits for anyone who crossed or continues it. In an idle scene, no one has crossed it."""
        complete = []
        while self._ended:
            oldest = self._ended[0]
            wait_seconds = MAX_JOIN_SECONDS * oldest.is_joinable if self.is_idle else HISTORY_SECONDS
            if seconds - oldest.last_seconds < wait_seconds:
                break
            complete += self._release_oldest()
        return complete

    def _release_oldest(self) -> list[Tracklet]:
        tracklet = self._ended.popleft()
        if successor := tracklet.find_successor([*self._ended, *self.active]):
            successor.prepend(tracklet)
            return []
        return [tracklet]

    def _predict_visible(self, frame: Frame) -> dict[Tracklet, BodyPosition]:
        """The positions of those who were just seen, or are known to be passing someone."""
        visible = (tracklet for tracklet in self.active if tracklet.crossed or not tracklet.is_lost)
        return {tracklet: tracklet.predict_position(frame.seconds) for tracklet in visible}

    def _update_active(self, state: FrameState) -> None:
        """Segments each known person at their predicted position."""
        frame, hidden, futures = state.frame, set[Tracklet](), {}
        positions = {tracklet: tracklet.predict_position(frame.seconds) for tracklet in self.active}
        for first, second in combinations(self.active, 2):
            if positions[first].intersects(positions[second]):
                hidden |= {first, second}
                first.crossed.add(second)
                second.crossed.add(first)
                first.is_lost = second.is_lost = True
        state.crossings.extend(positions[tracklet] for tracklet in self.active if tracklet in hidden)
        for tracklet, position in positions.items():
            if tracklet in hidden:
                continue
            if tracklet.is_confusable:
                self._end_tracklet(tracklet)  # at once, so that a new one can start while the person is in view
            elif state.is_stationary(tracklet, position):
                tracklet.mark_stationary(frame.seconds)
                state.positions[tracklet] = position
            elif state.can_skip(tracklet):
                state.positions[tracklet] = position
            else:
                futures[tracklet] = state.futures.get(tracklet) or self._submit_crop(frame, position)
        state.futures.clear()

        for tracklet, detection in zip(futures, _wait_for_results(futures.values()), strict=True):
            if detection and detection.is_at_side:  # whoever appears there next may be someone else
                tracklet.is_joinable = False
                self._end_tracklet(tracklet)
            elif detection and tracklet.accepts(detection) and _is_nearest(tracklet, detection, positions):
                tracklet.add_detection(detection)
                state.add_detection(tracklet, detection)
            else:
                tracklet.is_lost = True
                if len(tracklet.detections) == 1:  # it was never confirmed, and would hide whoever passes its position
                    self._end_tracklet(tracklet)
        for tracklet in list(self.active):
            if frame.seconds - tracklet.last_seconds > _MAX_LOST_SECONDS:
                for other in tracklet.crossed:  # someone who never left a crossing may be in the other's silhouette
                    other.mark_latest_uncertain(other.last_seconds - tracklet.last_seconds)
                self._end_tracklet(tracklet)

    def _segment_boxes(self, state: FrameState, boxes: Sequence[BodyPosition]) -> list[PersonDetection]:
        """One silhouette for each person in `boxes`, leaving out boxes that are plainly of a known person.

        The detector may give one person several boxes, and two companions' boxes may overlap. So their silhouettes
        decide whether two boxes are two people.
        """
        segmented = state.get_detections()
        visible = self._predict_visible(state.frame)
        unsegmented = [position for tracklet, position in visible.items() if tracklet not in segmented]

        def segment_distinct(positions: Iterable[BodyPosition]) -> list[PersonDetection]:
            covered, distinct = [detection.position for detection in segmented.values()], list[BodyPosition]()
            for position in positions:
                is_duplicate = any(other.is_aligned_with(position) for other in covered + distinct)
                if not is_duplicate and not any(map(position.intersects, unsegmented)):
                    distinct.append(position)
            return list(filter(None, self._segment_people(state.frame, distinct)))

        # The detector's boxes are approximate, so each person is cropped again around their first silhouette.
        candidates = segment_distinct(detection.position for detection in segment_distinct(boxes))
        detections: list[PersonDetection] = []
        for detection in sorted(candidates, key=lambda candidate: -candidate.position.height):
            if not _is_among(detection, detections):
                detections.append(detection)
        return detections

    def _end_merged(self, state: FrameState, detections: Sequence[PersonDetection]) -> None:
        """Ends each tracklet whose silhouette holds two of `detections`, which are different people."""
        for tracklet, own in state.get_detections().items():
            whole = (other for other in detections if other.position.height > _MIN_HEIGHT_RATIO * own.position.height)
            if sum(_is_among(detection, [own]) for detection in whole) > 1:
                tracklet.mark_latest_uncertain(MAX_INTERVAL)  # which reaches back to the previous detection
                tracklet.is_joinable = False
                self._end_tracklet(tracklet)
                del state.positions[tracklet]

    def _start_tracklets(self, state: FrameState, detections: Sequence[PersonDetection]) -> bool:
        """Starts a tracklet for each of `detections` whose person has none. Returns whether to detect again soon."""
        known = list(state.get_detections().values())
        unknown = [detection for detection in detections if not _is_among(detection, known)]
        for lost in [tracklet for tracklet in self.active if tracklet.is_lost and not tracklet.crossed]:
            predicted = lost.predict_position(state.frame.seconds)
            if any(predicted.intersects(detection.position) for detection in unknown):
                self._end_tracklet(lost)
        started = {Tracklet(detection): detection for detection in unknown if not detection.is_at_side}
        self.active += started
        for tracklet, detection in started.items():
            state.add_detection(tracklet, detection)
        isolated = [
            tracklet
            for tracklet, detection in started.items()
            if sum(map(detection.position.intersects, state.positions.values())) == 1
        ]
        self._backtrack(isolated)
        return bool(isolated) or len(started) < len(unknown)

    def _backtrack(self, tracklets: Sequence[Tracklet]) -> None:
        """Tracks new people backwards through the history, until they leave, are hidden, or cross someone."""
        backward = {tracklet: tracklet.copy_for_backtracking() for tracklet in tracklets}
        for state in list(self._history)[-2::-1]:
            positions = [copy.predict_position(state.frame.seconds) for copy in backward.values()]
            steps = zip(backward.items(), self._segment_people(state.frame, positions), strict=True)
            backward = dict(pair for pair, detection in steps if _extend_backward(*pair, state, detection))
        for tracklet in tracklets:
            tracklet.estimate_speed()

    def _submit_crop(self, frame: Frame, position: BodyPosition) -> Future[PersonDetection | None]:
        self.crop_count += 1
        return self._threads.submit(segment_person, self._segmenter, frame, position)

    def _segment_people(self, frame: Frame, positions: Sequence[BodyPosition]) -> list[PersonDetection | None]:
        return _wait_for_results([self._submit_crop(frame, position) for position in positions])

    def _end_tracklet(self, tracklet: Tracklet) -> None:
        if tracklet.is_lost:
            tracklet.mark_latest_uncertain()
        self.active.remove(tracklet)
        self._ended.append(tracklet)


def _wait_for_results[Result](futures: Iterable[Future[Result]]) -> list[Result]:
    results = []
    for future in futures:
        checkpoint()
        results.append(future.result())
    return results


def _is_among(detection: PersonDetection, others: Iterable[PersonDetection]) -> bool:
    """Whether the silhouette of `detection` is of the same body as one of `others`."""
    return any(detection.measure_overlap(other) > _MIN_DUPLICATE_OVERLAP for other in others)


def _is_nearest(tracklet: Tracklet, detection: PersonDetection, predicted: dict[Tracklet, BodyPosition]) -> bool:
    """Whether `detection` lies nearer to where `tracklet` was `predicted` than to anyone else who is in sight."""
    in_sight = (other for other in predicted if other is tracklet or not other.is_lost)
    return min(in_sight, key=lambda other: detection.position.measure_offset(predicted[other])) is tracklet


def _extend_backward(
    tracklet: Tracklet, backward: Tracklet, state: FrameState, detection: PersonDetection | None
) -> bool:
    """Adds `detection`, from the earlier `state`, to the `backward` copy of `tracklet`. Returns whether to continue."""
    if detection and detection.is_at_side:
        return False
    if not detection or not backward.accepts(detection):
        backward.is_lost = True
        if backward.last_seconds - state.frame.seconds < _MAX_MISS_SECONDS:
            return True
    elif crossed := [other for other, position in state.positions.items() if position.intersects(detection.position)]:
        if all(other.last_seconds == state.frame.seconds for other in crossed):
            return False  # an earlier tracklet was lost here, and `find_successor` decides whether this continues it
        # The other tracklet did not know of this person as they passed, and may have switched between the two.
        for other in filter(tracklet.resembles, crossed):
            other.split_frames.append(state.frame.index)
    elif not any(map(detection.position.intersects, state.crossings)):
        backward.add_detection(detection)
        state.add_detection(tracklet, detection)
        return True
    backward.mark_latest_uncertain()
    return False

"""Reads any upload as passes. Masks are one pass, and a video has one for each stretch of walking by each person."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from io import BytesIO
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from gaitdef.model.decode.files import Parts, get_single_video
from gaitdef.model.decode.levels import FootageError, create_no_labels_error
from gaitdef.model.decode.limits import Budget, check_detection_count, check_duration
from gaitdef.model.decode.timeline import Coverage
from gaitdef.model.errors import WalkError
from gaitdef.model.passes import NO_PERSON_DETAIL, Pass, build_pass
from gaitdef.model.request import Point, ReadRequest
from gaitdef.model.silhouette.sequence import MaskSequence, align_blocks, read_sequence
from gaitdef.model.silhouette.timing import resolve_timing
from gaitdef.model.video.models import VideoModels

if TYPE_CHECKING:
    from gaitdef.model.decode.source import Frame
    from gaitdef.model.tracking import Track

_RATE_SAMPLE_FRAMES = 12  # from which a video's length is estimated, without its pauses
_POINT_TOLERANCE_SECONDS = 0.5  # how long before or after a person's passes a point may still select them


def read_passes(parts: Parts, request: ReadRequest | None = None, models: VideoModels | None = None) -> list[Pass]:
    """At least one pass, in order of start. Raises WalkError for an unreadable upload, not a refused pass."""
    request = request or ReadRequest()
    if (data := get_single_video(parts)) is None:
        request.reject_video_options()
        return [_build_mask_pass(read_sequence(parts, label=request.label), request)]
    # FFmpeg and the tracker are slow to load, and most uploads of masks need neither.
    from gaitdef.model.decode.video import read_mask_video

    with suppress(FootageError):
        masks = align_blocks(read_mask_video(data, Budget(), request), label=request.label)
        return [_build_mask_pass(masks, request)]
    if request.label is not None:
        raise create_no_labels_error()
    tracks = _track_people(data, request, models or VideoModels())
    if request.point:
        tracks = [_select_track(tracks, request.point)]
    if not tracks:
        raise WalkError(
            "no_person", NO_PERSON_DETAIL + " Check `start` and `end`." * bool(request.start or request.end)
        )
    return _merge_tracks(tracks)


def _read_footage(data: bytes, request: ReadRequest) -> Generator[Frame]:
    """Yields the frames of the video `data` from the request's `start` to its `end`, within an upload's limits."""
    from gaitdef.model.decode.video import VideoFile

    with closing(VideoFile(BytesIO(data), request)) as video:
        frame_count, stored_index, sampled_seconds = video.count_frames(data), 0, list[float]()
        # `resolve_timing` refuses timestamps that do not rise, and a rate that is out of range.
        timestamps = request.timestamps
        clock = resolve_timing(np.zeros(len(timestamps or [0])), None, request.fps, timestamps)
        if frame_count == 1:  # phones save photographs in a video's container, as HEIC or AVIF
            raise FootageError
        for frame in video.read_intact_frames(Budget()):
            if frame.index < _RATE_SAMPLE_FRAMES:
                sampled_seconds.append(frame.seconds)
            elif frame.index == _RATE_SAMPLE_FRAMES:
                interval = 1 / clock.fps if clock.stated else float(np.median(np.diff(sampled_seconds)))
                check_duration(min(frame_count * interval, (request.end or math.inf) - (request.start or 0)))
            stored_index += frame.position is not None
            if timestamps and (frame.position is None or stored_index > len(timestamps)):
                continue
            timed = replace(frame, seconds=timestamps[stored_index - 1] - timestamps[0]) if timestamps else frame
            if request.end is not None and timed.seconds > request.end:
                return
            if timed.seconds >= (request.start or 0):
                yield timed
        if timestamps is not None and len(timestamps) != stored_index:
            raise WalkError(
                "invalid_rate", f"There are {len(timestamps)} timestamps for {stored_index} frames. Give one per frame."
            )


def _track_people(data: bytes, request: ReadRequest, models: VideoModels) -> list[Track]:
    from gaitdef.model.tracking import PassTracker, Track

    with closing(_read_footage(data, request)) as frames:
        if (first := next(frames, None)) is None:  # before the networks are loaded, this checks the video's size
            raise WalkError("invalid_stretch", "No frame lies from `start` to `end`.")
        tracks, coverage = list[Track](), Coverage()
        with closing(PassTracker(models.load(), request.purpose, is_unbounded=False)) as driver:
            for frame in chain([first], frames):
                coverage.add_frame(frame.seconds - first.seconds, is_damaged=False)
                tracks += driver.update(frame)
                check_detection_count(driver.tracker.crop_count)
            if error := coverage.get_error():
                raise error
            return tracks + driver.flush()


def _merge_tracks(tracks: Sequence[Track]) -> list[Pass]:
    """Numbers all the passes in order of start, and records each one's track and the tracks in the same clothes."""
    from gaitdef.model.video.segmenter import SAME_CLOTHES, compute_colour_distance

    colours = [
        np.median([detection.colours for walk_pass in track for detection in walk_pass.detections], axis=0)
        for track in tracks
    ]
    passes = []
    for track_index, track in enumerate(tracks):
        distances = (compute_colour_distance(colours[track_index], other) for other in colours)
        similar = frozenset(index for index, distance in enumerate(distances) if distance < SAME_CLOTHES)
        passes += [replace(walk_pass, track_index=track_index, same_clothes=similar) for walk_pass in track]
    passes.sort(key=lambda walk_pass: walk_pass.start)
    return [replace(walk_pass, number=number) for number, walk_pass in enumerate(passes, 1)]


def _select_track(tracks: Sequence[Track], point: Point) -> Track:
    def measure_distance(track: Track) -> float:
        """From `point` to the person's centre, in body heights. It is infinite if `point` is not on them."""
        first, last = track[0].track_detections[0], track[0].track_detections[-1]
        if not first.seconds - _POINT_TOLERANCE_SECONDS <= point.seconds <= last.seconds + _POINT_TOLERANCE_SECONDS:
            return math.inf
        nearest = min(track[0].track_detections, key=lambda detection: abs(detection.seconds - point.seconds))
        box = nearest.body.box.union(nearest.position.to_box(0.4, 1))
        is_inside = box.left <= point.x <= box.right and box.top <= point.y <= box.bottom
        return math.dist(point[1:], nearest.position[:2]) / nearest.position.height if is_inside else math.inf

    if min(map(measure_distance, tracks), default=math.inf) == math.inf:
        raise WalkError(
            "invalid_point",
            "No one is at that `point`. Give SECONDS,X,Y in the upright video's own pixels, from its top left corner, "
            "at a moment when the person is clear of others. /tracks and `gaitdef inspect` give each person's point.",
        )
    return min(tracks, key=measure_distance)


def _build_mask_pass(sequence: MaskSequence, request: ReadRequest) -> Pass:
    if request.point:
        raise WalkError("invalid_point", "`point` chooses a person in ordinary video, not in masks. Leave it out.")
    clock = sequence.clock(request.fps, request.timestamps)
    seconds = clock.frames / clock.fps
    first = int(seconds.searchsorted(request.start or 0))
    last = len(seconds) if request.end is None else int(seconds.searchsorted(request.end, "right"))
    if first >= last:
        raise WalkError("invalid_stretch", f"No frame lies from `start` to `end`. The last is at {seconds[-1]:.1f} s.")
    selected = np.s_[first:last]
    return build_pass(sequence.part(selected), clock._replace(frames=clock.frames[selected]), request.purpose)

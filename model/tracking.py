"""The one driver of the tracker, for uploads, recordings and cameras: frames in, each person's passes out."""

import math
from collections.abc import Iterable
from dataclasses import replace

from gaitdef.model.decode.source import SUFFICIENT_FPS, Frame
from gaitdef.model.decode.timeline import PAUSE_SECONDS
from gaitdef.model.errors import Purpose, WalkError
from gaitdef.model.passes import Pass, build_video_pass
from gaitdef.model.video.models import Networks
from gaitdef.model.video.tracker import HISTORY_SECONDS, Tracker
from gaitdef.model.video.tracklet import Tracklet, split_into_passes

Track = list[Pass]  # one person's passes, accepted or refused, in order. It is never empty

# This halves 50 or 60 fps, and leaves 30 unchanged. Interpolating every second frame of 25 fps names fewer people.
MAX_FPS = 2 * SUFFICIENT_FPS - 1
_MAX_DWELL_SECONDS = 15  # in view, after which a person's track is returned without waiting for them to leave
_MIN_EARLY_PASS_SECONDS = 6  # such a track waits for a pass that began less than this long ago
_MIN_SIDE_PIXELS, _MAX_SIDE_RATIO = 32, 16


class PassTracker:
    def __init__(self, networks: Networks, purpose: Purpose = "identify", *, is_unbounded: bool = True) -> None:
        """With `is_unbounded`, a person who stays in view has one early track, and their later passes are discarded."""
        self.tracker, self._purpose, self._is_unbounded = Tracker(networks), purpose, is_unbounded
        self._last_seconds, self._size = -math.inf, (0, 0)

    def close(self) -> None:
        self.tracker.close()

    def is_due(self, frame: Frame, max_fps: float = MAX_FPS) -> bool:
        """Whether tracking `frame` keeps within `max_fps`."""
        return (frame.seconds - self._last_seconds) * max_fps >= 1

    def update(self, frame: Frame) -> list[Track]:
        """Takes the next frame, and returns the tracks that are now complete."""
        if not self.is_due(frame):
            return []
        width, height = frame.region_size
        if min(width, height) < max(_MIN_SIDE_PIXELS, max(width, height) / _MAX_SIDE_RATIO):
            raise WalkError(
                "unreadable_file",
                f"Only {width}x{height} pixels can be searched, which is too small or too narrow to hold a person. "
                "Check the video's size, and any `region` or `pixel_aspect`.",
            )
        # After a pause or a change of size, whoever is at the same position may be someone else.
        is_new_scene = frame.seconds - self._last_seconds > PAUSE_SECONDS or frame.size != self._size
        tracks = self.flush() if is_new_scene else []
        self._last_seconds, self._size = frame.seconds, frame.size
        tracks += self._finish_tracklets(self.tracker.update(frame))
        for tracklet in self.tracker.active if self._is_unbounded else ():
            if frame.seconds - tracklet.first.seconds > _MAX_DWELL_SECONDS:
                # Later detections may still be marked as uncertain.
                tracks += self._report_early(tracklet, frame.seconds - HISTORY_SECONDS)
        return tracks

    def flush(self) -> list[Track]:
        """Returns the remaining tracks. The frames that follow are treated as a new stream."""
        self._last_seconds = -math.inf
        return self._finish_tracklets(self.tracker.reset())

    def _finish_tracklets(self, tracklets: Iterable[Tracklet]) -> list[Track]:
        unreported = (tracklet for tracklet in tracklets if not tracklet.is_reported)
        return [track for tracklet in unreported for track in self._build_tracks(tracklet, math.inf)]

    def _report_early(self, tracklet: Tracklet, until_seconds: float) -> list[Track]:
        tracks = [] if tracklet.is_reported else self._build_tracks(tracklet, until_seconds)
        starts = [walk_pass.start for track in tracks for walk_pass in track if walk_pass.walk]
        if starts and until_seconds - starts[0] < _MIN_EARLY_PASS_SECONDS:
            tracklet.discard_before(starts[0])
            return []
        tracklet.discard_before(until_seconds)
        if not starts:
            return []
        tracklet.is_reported = True
        return tracks

    def _build_tracks(self, tracklet: Tracklet, until_seconds: float) -> list[Track]:
        """A track for each run of `tracklet` that is certainly one person, and has a pass."""
        tracks = []
        for run in tracklet.get_certain_runs(until_seconds):
            passes = (build_video_pass(detections, self._purpose) for detections in split_into_passes(run))
            tracks.append([replace(item, number=number, track_detections=run) for number, item in enumerate(passes, 1)])
        return list(filter(None, tracks))

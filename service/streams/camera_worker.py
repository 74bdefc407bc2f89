"""Watches one camera, for as long as this process holds its lease."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from operator import not_
from typing import Any, NoReturn

import cv2
from tenacity import Retrying, retry_if_result, wait_exponential

from gaitdef.gallery.errors import GalleryError, NotFound
from gaitdef.gallery.storage import catalog
from gaitdef.model.concurrency import Cancelled, use_checkpoint_handler
from gaitdef.model.decode.camera import Camera
from gaitdef.model.decode.timeline import Coverage
from gaitdef.model.errors import CameraError, VideoModelError, WalkError
from gaitdef.model.request import VideoOptions
from gaitdef.model.tracking import MAX_FPS, PassTracker, Track
from gaitdef.service import metrics
from gaitdef.service.pipeline.service import Service
from gaitdef.service.schemas.streams import CameraStatus
from gaitdef.service.storage import cameras, probes, sightings
from gaitdef.service.storage.audit import Event
from gaitdef.service.storage.counters import TrackCounters
from gaitdef.service.storage.keys import SERVICE
from gaitdef.service.streams.background import retry_while_unavailable, sleep_or_cancel
from gaitdef.service.streams.door_line import DoorLine
from gaitdef.service.streams.track_identifier import TrackIdentifier

_FPS_BY_MAX_LAG = {1.0: MAX_FPS, 2.0: 16, 4.0: 9}  # past the last lag, in seconds, no frame is tracked
_MAX_LAG_SECONDS = 10.0  # past it even decoding cannot keep up, and only reconnecting drops the backlog
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 8.0
_REPORT_INTERVAL = 2.0  # seconds of the stream
_MAX_PICTURE_WAIT_SECONDS = 5  # for a keyframe, after which a damaged picture is better than none
_MAX_PENDING_TRACKS = 100  # kept while the gallery cannot be searched
_OVERLOADED_DETAIL = "The service cannot process the stream as fast as it arrives. Use a smaller stream, or add cores."
log = logging.getLogger("gaitdef")


def capture_picture(camera: dict[str, Any]) -> bytes:
    """A JPEG of the camera's next intact frame, over a connection of its own. Raises `CameraError` or `WalkError`."""
    if camera["url"] is None:
        raise CameraError(camera["detail"])
    with closing(Camera(camera["url"], VideoOptions(**camera["video_options"] or {})).read_frames()) as frames:
        frame = next(frame for frame in frames if not frame.is_damaged or frame.seconds > _MAX_PICTURE_WAIT_SECONDS)
        return cv2.imencode(".jpg", frame.to_image("bgr24"))[1].tobytes()


class CameraWorker:
    def __init__(self, service: Service, camera: dict[str, Any], process_id: str, stop: threading.Event) -> None:
        self._service, self._row, self._process_id, self._stop = service, camera, process_id, stop
        self._counters, self._status = TrackCounters(**camera["tally"]), CameraStatus()
        gallery, name, region = camera["gallery"], camera["name"], camera["region"]
        self._camera = Camera(camera["url"], VideoOptions(**camera["video_options"] or {}), region and tuple(region))
        self._identifier = TrackIdentifier(
            service=service,
            gallery=gallery,
            budget=camera["budget"],
            counters=self._counters,
            event_template=Event("identify", SERVICE, gallery=gallery, model=service.embedder.fingerprint, source=name),
            camera=name,
            region=region,
            line=camera["line"] and DoorLine(*camera["line"]),
        )
        self._pending: deque[tuple[Track, float]] = deque(maxlen=_MAX_PENDING_TRACKS)
        self._start_time = 0.0  # the Unix time from which the current connection's seconds are counted
        self._pause_deadline = 0.0

    def run(self) -> None:
        """Reconnects until `stop` is set or the lease is lost, and then raises `Cancelled`."""
        sleep = partial(sleep_or_cancel, self._stop)
        backoff = wait_exponential(_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        with use_checkpoint_handler(self._handle_checkpoint):
            while Retrying(sleep=sleep, wait=backoff, retry=retry_if_result(not_))(self._watch_connection):
                sleep(_MIN_RETRY_SECONDS)

    def _handle_checkpoint(self) -> None:
        self._service.stream_scheduler.pause_camera(self._pause_deadline)
        sleep_or_cancel(self._stop, 0)

    def _watch_connection(self) -> bool:
        """Returns when the connection fails, with whether it had lasted until a report."""
        try:
            with closing(PassTracker(self._service.video_models.load())) as driver:
                try:
                    self._track_frames(driver)
                except CameraError:
                    self._identify_tracks(driver.flush())
                    raise
        except (CameraError, WalkError) as error:
            code, detail = error.code, error.detail
        except VideoModelError as error:
            code, detail = "video_models_missing", str(error)
        except Exception:
            log.exception("The camera %s failed.", self._row["name"])
            code, detail = "internal_error", "The service failed. Its log has the cause."
        was_connected = self._status.state in ("watching", "stalled")
        self._report_status(CameraStatus(state="offline", code=code, detail=detail))
        return was_connected

    def _track_frames(self, driver: PassTracker) -> NoReturn:
        camera, coverage, frame_counts, reported_seconds = self._camera, Coverage(), Counter[str](), 0.0
        with closing(camera.read_frames()) as frames:
            while True:
                frame = next(frames)
                self._pause_deadline = self._service.stream_scheduler.report_camera_lag(camera.lag)
                if frame.index == 0:
                    self._identifier.check_line(frame)
                self._start_time = (frame.received_at or 0) - frame.seconds
                if camera.lag > _MAX_LAG_SECONDS:
                    raise CameraError(_OVERLOADED_DETAIL, "overloaded")
                coverage.add_frame(frame.seconds - reported_seconds, is_damaged=frame.is_damaged)
                frame_counts["received"] += 1
                if driver.is_due(frame, next((fps for lag, fps in _FPS_BY_MAX_LAG.items() if camera.lag < lag), 0)):
                    frame_counts["tracked"] += 1
                    if tracks := driver.update(frame):
                        self._identify_tracks(tracks)
                elif driver.is_due(frame):
                    frame_counts["shed"] += 1
                    metrics.shed_frames.inc()
                if coverage.end >= _REPORT_INTERVAL:
                    self._report_interval(coverage, frame_counts)
                    coverage, reported_seconds = Coverage(intervals=coverage.intervals), frame.seconds
                    frame_counts.clear()

    def _report_interval(self, coverage: Coverage, frame_counts: Counter[str]) -> None:
        """The state is `watching` only if someone who walked past in this interval could have been named."""
        self._counters.add_seconds(coverage.end)
        error = self._identify_tracks([]) or coverage.get_error()
        error = error or (None if frame_counts["tracked"] else WalkError("overloaded", _OVERLOADED_DETAIL))
        status = CameraStatus(
            state="stalled" if error else "watching",
            code=error.code if error else None,
            detail=error.detail if error else None,
            fps=round(frame_counts["received"] / coverage.end, 1),
            shed_fps=round(frame_counts["shed"] / coverage.end, 1),
            lag=round(self._camera.lag, 2),
        )
        self._report_status(status)

    def _identify_tracks(self, tracks: Iterable[Track]) -> GalleryError | WalkError | None:
        """Identifies the pending tracks and `tracks`. If the gallery cannot be searched, keeps them and returns why."""
        self._pending.extend((track, self._start_time) for track in tracks)
        try:
            self._identifier.require_calibration()
            with self._service.database.read() as db:
                self._service.galleries.open(db, self._row["gallery"])  # raises during re-embedding
            while self._pending:
                match = self._identifier.identify_track(*self._pending[0])
                self._pending.popleft()
                if match:
                    self._save_state(match)
        except NotFound:  # the gallery has been erased, and this camera with it
            raise Cancelled from None
        except (GalleryError, WalkError) as error:
            return error
        except Exception:
            self._pending.clear()  # or a track that causes a failure would be retried for ever
            raise
        return None

    def _report_status(self, status: CameraStatus) -> None:
        if status.code and (status.state, status.code) != (self._status.state, self._status.code):
            log.warning("The camera %s is %s. %s", self._row["name"], status.state, status.detail)
        self._status = status
        self._save_state()

    def _save_state(self, *matches: sightings.Match) -> None:
        row = self._row

        def write_rows() -> None:
            with self._service.database.write() as db:
                catalog.lock_gallery(db, row["gallery_id"])
                holds_lease = cameras.holds_lease(db, self._process_id, cameras.get_lease_name(row["id"]))
                if not (holds_lease and cameras.report_status(db, row, self._status, self._counters)):
                    raise Cancelled
                probes.keep_probes(db, row["gallery_id"], self._identifier.unsaved_probes)
                sightings.store_matches(db, row["gallery_id"], matches)

        retry_while_unavailable(write_rows, self._stop)
        self._identifier.unsaved_probes.clear()

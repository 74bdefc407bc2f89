"""One run of a job: it searches the recording from the latest save, until the end or until it is stopped.

A save stores the matches so far, with the position, in one transaction. The tracker is reset after every save,
whether or not the run continues. So the result is the same however often the job is interrupted.
"""

import logging
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.storage import catalog
from gaitdef.model.concurrency import Cancelled, use_checkpoint_handler
from gaitdef.model.decode.frame import create_damaged_error
from gaitdef.model.decode.levels import FootageError
from gaitdef.model.decode.limits import check_recording
from gaitdef.model.decode.source import Position
from gaitdef.model.decode.timeline import Coverage
from gaitdef.model.decode.video import VideoFile
from gaitdef.model.errors import WalkError
from gaitdef.model.request import VideoOptions
from gaitdef.model.tracking import PassTracker, Track
from gaitdef.service.pipeline.scheduling import TimeSlice
from gaitdef.service.pipeline.service import Service
from gaitdef.service.storage import budget, jobs, probes, sightings
from gaitdef.service.storage.audit import Event
from gaitdef.service.storage.counters import TrackCounters
from gaitdef.service.streams.background import retry_while_unavailable
from gaitdef.service.streams.door_line import DoorLine
from gaitdef.service.streams.recordings import Recordings
from gaitdef.service.streams.track_identifier import TrackIdentifier
from gaitdef.service.vocabulary import JobState

# Seconds of recording between saves: while the scene is idle, while no one is tracked, and otherwise. The last splits
# the tracks of whoever is in view.
_IDLE_SAVE_INTERVAL, _EMPTY_SAVE_INTERVAL, _MAX_SAVE_INTERVAL = 30, 120, 600
_REPORT_INTERVAL = 1.0  # seconds between reports of progress, which also detect that the job was cancelled
log = logging.getLogger("gaitdef")


def run_job(service: Service, job_id: str, stop: threading.Event) -> None:
    with service.database.write() as db:
        job = jobs.begin_run(db, job_id)
    if job:
        with suppress(Cancelled):
            _JobRun(service, job, stop).run()
    with service.database.read() as db:
        if job_id not in jobs.list_unfinished(db):
            Recordings(service.settings).delete(job_id)


class _JobRun:
    def __init__(self, service: Service, job: sa.RowMapping, stop: threading.Event) -> None:
        self._service, self._job, self._stop = service, job, stop
        self._recordings, self._counters = Recordings(service.settings), TrackCounters(**job["tally"])
        self._options = VideoOptions(fps=job["fps"], **job["video_options"] or {})
        self._position = Position(**job["position"])
        self._coverage = Coverage(**job["coverage"] or {"end": max(self._position.seconds, 0)})
        event_fields = {name: job[name] for name in ("gallery", "input_digest", "source")}
        self._identifier = TrackIdentifier(
            service=service,
            gallery=job["gallery"],
            budget=job["budget"],
            counters=self._counters,
            event_template=Event("identify", job["key"], model=service.embedder.fingerprint, **event_fields),
            job=job["id"],
            region=job["region"] and tuple(job["region"]),
            line=job["line"] and DoorLine(*job["line"]),
        )
        self._matches: list[sightings.Match] = []  # since the latest save
        self._time_slice, self._reported_at, self._progress = TimeSlice(), time.monotonic(), job["progress"]

    def run(self) -> None:
        try:
            self._identifier.require_calibration()
            with use_checkpoint_handler(self._handle_checkpoint):
                self._search_recording()
                self._require_searched_footage()
            self._progress = 1
            self._save_state("done")
        except WalkError as error:
            self._save_state("failed", error={"code": error.code, "detail": error.detail})
        except Exception:
            log.exception("A job failed.")
            detail = "The service failed. Its log has the cause."
            self._save_state("failed", error={"code": "internal_error", "detail": detail})

    def _open_recording(self) -> closing[VideoFile]:
        return closing(self._recordings.open_video(self._job["id"], self._options, self._identifier.region))

    def _search_recording(self) -> None:
        networks = retry_while_unavailable(self._service.video_models.load, self._stop)
        coverage, saved_seconds, is_damaged = self._coverage, self._position.seconds, False
        with self._open_recording() as video, closing(PassTracker(networks)) as driver:
            for frame in video.read_frames(self._position):
                check_recording(frame.seconds)
                if not coverage.end:
                    self._identifier.check_line(frame)
                coverage.add_frame(frame.seconds, is_damaged=(is_damaged := frame.is_damaged))
                self._position, self._progress = frame.position or self._position, max(self._progress, video.progress)
                self._identify_tracks(driver.update(frame))
                busy_interval = _MAX_SAVE_INTERVAL if driver.tracker.active else _EMPTY_SAVE_INTERVAL
                save_interval = _IDLE_SAVE_INTERVAL if driver.tracker.is_idle else busy_interval
                if frame.position and frame.seconds - saved_seconds > save_interval:
                    self._identify_tracks(driver.flush())
                    saved_seconds = frame.seconds
                    self._save_state(None)
            self._identify_tracks(driver.flush())
            if coverage.intervals:  # add the last frame's own duration
                duration = min(self._position.interval, coverage.intervals[-1])
                coverage.add_frame(coverage.end + duration, is_damaged=is_damaged)
            if missing_seconds := video.estimate_missing_seconds(coverage.end):
                coverage.extend(coverage.end + missing_seconds, "unreadable_file")

    def _require_searched_footage(self) -> None:
        """Raises WalkError if no one was found because the recording has nothing in which anyone could be."""
        if self._counters.tracks:
            return
        if error := self._coverage.get_error():
            raise error
        if not self._coverage.end:
            raise create_damaged_error("video") if self._position.packet < 0 else FootageError()
        with self._open_recording() as video:
            if not video.holds_masks():
                return
        raise WalkError("unsupported_format", "The video holds masks, not a camera's footage. Send it to /identify.")

    def _identify_tracks(self, tracks: Iterable[Track]) -> None:
        for track in tracks:
            identify = partial(self._identifier.identify_track, track, self._job["recorded_at"])
            if match := retry_while_unavailable(identify, self._stop):
                self._matches.append(match)

    def _save_state(self, final_state: JobState | None, **columns: Any) -> None:
        job = self._job
        columns |= {"tally": vars(self._counters), "coverage": vars(self._coverage), "progress": self._progress}
        columns |= {"position": self._position._asdict()} if self._position.packet >= 0 else {}

        def write_rows() -> None:
            with self._service.database.write() as db:
                catalog.lock_gallery(db, job["gallery_id"])
                if not jobs.update_job(db, job["id"], job["run"], **columns):
                    raise Cancelled
                budget.hold_matches(db, job["id"], self._matches)
                probes.keep_probes(db, job["gallery_id"], self._identifier.unsaved_probes)
                if final_state:
                    jobs.end_job(db, job["id"], job["run"], final_state)

        retry_while_unavailable(write_rows, self._stop)
        self._matches.clear()
        self._identifier.unsaved_probes.clear()
        if final_state:
            self._recordings.delete(job["id"])

    def _handle_checkpoint(self) -> None:
        """Stops if asked to, yields the CPU to uploads, and reports progress."""
        if self._stop.is_set():
            raise Cancelled
        self._service.stream_scheduler.pause_recording(self._time_slice)
        if time.monotonic() - self._reported_at > _REPORT_INTERVAL:
            self._reported_at = time.monotonic()
            retry_while_unavailable(self._report_progress, self._stop)

    def _report_progress(self) -> None:
        with self._service.database.write() as db:
            if not jobs.update_job(db, self._job["id"], self._job["run"], progress=self._progress):
                raise Cancelled

"""Turns a job's or a camera's track into a sighting or a count, through the same stages as an upload."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace

import numpy as np

from gaitdef.gallery.scoring.decision import DEFAULT_TARGET, REMEDIES
from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.schema import generate_id
from gaitdef.model.decode.source import Frame, Region
from gaitdef.model.errors import WalkError
from gaitdef.model.passes import select_usable_passes
from gaitdef.model.tracking import Track
from gaitdef.service import metrics
from gaitdef.service.pipeline.identify import Identification, identify_walks
from gaitdef.service.pipeline.service import Service
from gaitdef.service.pipeline.stages import EmbeddedWalk, attach_embeddings, prepare_inputs
from gaitdef.service.schemas.requests import IdentifyQuery
from gaitdef.service.schemas.streams import SightingBox
from gaitdef.service.storage.audit import Event
from gaitdef.service.storage.budget import MIN_DAILY_TRACKS
from gaitdef.service.storage.counters import TrackCounters
from gaitdef.service.storage.probes import Probe
from gaitdef.service.storage.sightings import Match
from gaitdef.service.streams.door_line import DoorLine, Path

_TARGET_STEPS = 63  # between a match's probability and its target. Bisection tries six


@dataclass(frozen=True, kw_only=True)
class TrackIdentifier:
    """Identifies the tracks of one job or camera, and counts them in `counters`."""

    service: Service
    gallery: str
    budget: float
    counters: TrackCounters
    event_template: Event  # for each match's row in the audit log
    job: str | None = None
    camera: str | None = None
    region: Region | None = None  # detections are relative to its top left corner
    line: DoorLine | None = None
    unsaved_probes: list[Probe] = field(default_factory=list)  # for review. The caller stores and clears them

    def check_line(self, frame: Frame) -> None:
        """Raises WalkError if no one in `frame` could cross the line."""
        if self.line:
            self.line.check_region(frame.region)

    def require_calibration(self) -> None:
        """Raises WalkError if the model cannot name anyone."""
        if self.service.calibration is None:
            raise WalkError("model_uncalibrated", REMEDIES["uncalibrated"])

    def identify_track(self, track: Track, start_time: float | None) -> Match | None:
        """`start_time` is the Unix time from which the track's seconds are counted, if it is known."""
        service, origin = self.service, "job" if self.job else "camera"
        try:
            usable_passes = select_usable_passes(track)
        except WalkError as refusal:
            self.counters.add_unusable_track(refusal.code, refusal.detail)
            metrics.tracks.labels(origin, "unusable").inc()
            return None
        with service.database.read() as db:
            gallery_target = catalog.get_state(db, self.gallery).false_match_target or DEFAULT_TARGET
        budget_target = self.budget / MIN_DAILY_TRACKS if self.job else self.counters.compute_target(self.budget)
        target = min(budget_target, gallery_target)
        embeddings = service.embed.submit(prepare_inputs(service, usable_passes)).result()
        _, walks = attach_embeddings(service, usable_passes, embeddings, "identify")
        result = self._identify_walks(walks, target)
        best, conclusion = result.searches[result.conclusion.best], result.conclusion
        min_target = self._find_min_target(walks, result) if self.job and conclusion.match else target
        self.counters.add_track(target, extrapolated=best.extrapolated)
        self.counters.calibration_resolution = service.calibration.resolution if service.calibration else 0
        metrics.tracks.labels(origin, "match" if conclusion.match else "unknown").inc()
        search = replace(result.event, details=result.event.details | {origin: self.job or self.camera})
        at = None if start_time is None else round(start_time + usable_passes[0].start, 3)
        if probe := result._replace(event=search).build_probe(at):
            self.unsaved_probes.append(probe)
        if not conclusion.match:
            return None
        middle = best.walk.source.detections[len(best.walk.source.detections) // 2]
        (left, top, right, bottom), (x, y) = middle.body.box, self.region[:2] if self.region else (0, 0)
        path = Path.from_track(track, (x, y))
        box = SightingBox(
            seconds=round(middle.seconds, 3), left=left + x, top=top + y, right=right + x, bottom=bottom + y
        )
        columns = {
            "job": self.job,
            "camera": self.camera,
            "start": usable_passes[0].start,
            "end": usable_passes[-1].end,
            "at": at,
            "direction": self.line.find_direction(path) if self.line else None,
            "heading": path.compute_heading(),
            "box": box.model_dump(),
            "false_match_probability": conclusion.probabilities[0],
            "false_match_target": target,
            "extrapolated": best.extrapolated or best.candidates[0].extrapolated,
        }
        return Match(search, columns, min_target)

    def _identify_walks(self, walks: list[EmbeddedWalk], target: float) -> Identification:
        query = IdentifyQuery.model_validate({"gallery": self.gallery, "false_match_target": target})
        return identify_walks(self.service, query, walks, lambda: replace(self.event_template, id=generate_id()))[0]

    def _find_min_target(self, walks: list[EmbeddedWalk], match: Identification) -> float:
        """The strictest target that gives `match`. The decision has other conditions than its probability's."""
        target = match.searches[0].target
        candidates = np.geomspace(max(match.conclusion.probabilities[0], 1e-6 * target), target, _TARGET_STEPS, False)

        def is_match(candidate: float) -> bool:
            return self._identify_walks(walks, candidate).event.subject_ref == match.event.subject_ref

        return float([*candidates, target][bisect_left(candidates, True, key=is_match)])

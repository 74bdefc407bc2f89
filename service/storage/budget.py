"""One false match target for a whole job, from its source's daily traffic.

The traffic is known only when the job ends. Until then it searches at the loosest target that it could get, and its
matches are held.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from gaitdef.service.storage import probes, sightings
from gaitdef.service.storage.audit import Event
from gaitdef.service.storage.counters import DAY_SECONDS, TrackCounters
from gaitdef.service.storage.schema import held_matches, jobs

# The traffic that any source is assumed to have. It leaves budget for the rest of a day whose first file is quiet, and
# gives all of a quiet source's jobs the same target, in whatever order they come.
MIN_DAILY_TRACKS = 200
_WINDOW_SECONDS = 7 * DAY_SECONDS  # before and after a recording, so that weekends are averaged out
_START = sa.func.coalesce(jobs.c.recorded_at, jobs.c.created_at)
_SECONDS = jobs.c.position["seconds"].as_float()


class Traffic(NamedTuple):
    """The tracks in an interval of Unix time. They are taken to be spread evenly."""

    start: float
    end: float
    track_count: float

    def clip_interval(self, start: float, end: float) -> Traffic:
        start, end = max(start, self.start), min(end, self.end)
        return Traffic(start, end, self.track_count * max(end - start, 0) / (self.end - self.start))


def hold_matches(db: sa.Connection, job_id: str, matches: Sequence[sightings.Match]) -> None:
    """Stores `matches` until their job ends. The caller holds the gallery's lock."""
    for subject_id, (search, columns, min_target) in sightings.resolve_subjects(db, matches):
        ids = {"search_id": search.id, "job": job_id, "subject_id": subject_id}
        db.execute(held_matches.insert().values(**ids, min_target=min_target, search=vars(search), sighting=columns))


def release_matches(db: sa.Connection, job: sa.RowMapping) -> TrackCounters:
    """Makes sightings of the ended job's matches that meet its final target. Returns its final counters."""
    counters = TrackCounters(**job["tally"])
    if counters.false_match_target is None:
        return counters
    target = min(counters.false_match_target, job["budget"] / _read_daily_tracks(db, job))
    is_extrapolated = target < counters.calibration_resolution
    rows = db.execute(held_matches.delete().where(held_matches.c.job == job["id"]).returning(held_matches)).all()
    matches = []
    for row in sorted(rows, key=lambda row: row.sighting["start"]):
        if row.min_target <= target:
            search = Event(**row.search | {"details": row.search["details"] | {"false_match_target": target}})
            changes = {"false_match_target": target, "extrapolated": is_extrapolated or row.sighting["extrapolated"]}
            matches.append(sightings.Match(search, row.sighting | changes))
    probes.demote_matches(db, [row.search_id for row in rows if row.min_target > target])
    return replace(
        counters,
        false_match_target=target,
        expected_false_sightings=counters.tracks * target,
        extrapolated=counters.extrapolated or is_extrapolated,
        repeated_sightings=sightings.store_matches(db, job["gallery_id"], matches),
    )


def _read_daily_tracks(db: sa.Connection, job: sa.RowMapping) -> float:
    """Jobs with no `source` count as one source. Like undated jobs, they are never taken to overlap."""
    start = job["created_at"] if job["recorded_at"] is None else job["recorded_at"]
    query = sa.select(_START, _START + _SECONDS, jobs.c.tally["tracks"].as_float(), jobs.c.recorded_at).where(
        *(jobs.c[column] == job[column] for column in ("gallery_id", "source", "scope")),
        _START.between(start - _WINDOW_SECONDS, start + _WINDOW_SECONDS),
        _SECONDS > 0,
    )
    dated, undated = list[Traffic](), list[Traffic]()
    for *fields, recorded_at in db.execute(query):
        (undated if None in (job["source"], recorded_at) else dated).append(Traffic(*fields))
    recordings = [*remove_overlaps(dated), *undated]
    daily_tracks = estimate_daily_tracks(recordings, start, start + job["position"].get("seconds", 0))
    return max(daily_tracks, float(job["tally"]["tracks"]))


def remove_overlaps(recordings: Iterable[Traffic]) -> Iterator[Traffic]:
    """Yields the part of each recording that no earlier one covers."""
    covered_until = -math.inf
    for recording in sorted(recordings, key=lambda recording: (recording.start, -recording.end)):
        if recording.end > covered_until:
            yield recording.clip_interval(covered_until, math.inf)
            covered_until = recording.end


def estimate_daily_tracks(recordings: Sequence[Traffic], start: float, end: float) -> float:
    """The tracks a day at a source, for its recording from `start` to `end`, which `recordings` include.

    It is the mean of all days or the count of that recording's day, whichever is greater. Time between recordings
    counts as empty, as a recorder that is triggered by motion leaves it.
    """
    days = (
        [part for recording in recordings if (part := recording.clip_interval(*bounds)).end > part.start]
        for bounds in ((end - DAY_SECONDS, end), (start, start + DAY_SECONDS))
    )
    day_count, day_seconds = max(map(_sum_traffic, days))
    total_count, total_seconds = _sum_traffic(recordings)
    # Tracks that neither the minimum nor other days allow for are taken to continue through the rest of the day.
    excess_count = max(day_count - max(MIN_DAILY_TRACKS / 2, total_count - day_count), 0)
    return max(
        MIN_DAILY_TRACKS,
        total_count * DAY_SECONDS / max(total_seconds, DAY_SECONDS),
        day_count + (excess_count and excess_count * max(DAY_SECONDS / day_seconds - 1, 0)),
    )


def _sum_traffic(recordings: Sequence[Traffic]) -> tuple[float, float]:
    """The number of tracks, and the seconds over which they are spread."""
    if not recordings:
        return 0, 0
    starts, ends, track_counts = zip(*recordings, strict=True)
    return sum(track_counts), max(
        max(ends) - min(starts), sum(recording.end - recording.start for recording in recordings)
    )

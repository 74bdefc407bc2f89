"""Sightings: the times at which enrolled people were seen."""

import math
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from gaitdef.gallery.storage import catalog, store
from gaitdef.gallery.storage.database import Database
from gaitdef.gallery.storage.schema import galleries, subjects
from gaitdef.service.schemas.streams import SightingsFilter, SightingsQuery
from gaitdef.service.storage import audit, feed, probes
from gaitdef.service.storage.counters import allocate_number
from gaitdef.service.storage.schema import audit as audit_table
from gaitdef.service.storage.schema import jobs, sightings

_SOURCE = sa.func.coalesce(sightings.c.camera, jobs.c.source)
SELECT = (
    sa.select(sightings, *subjects.c["subject", "name"], jobs.c.filename, subjects.c.id.label("subject_ref"))
    .add_columns(galleries.c.name.label("gallery"), _SOURCE.label("source"))
    .join_from(sightings, subjects)
    .join(galleries, galleries.c.id == sightings.c.gallery_id)
    .outerjoin(jobs, jobs.c.id == sightings.c.job)
)
_VERDICT = sa.func.coalesce(audit.select_verdict(sightings.c.search_id, sightings.c.subject_id), "unreviewed")
_PAGE_SIZE = 1000
# Start times in file names are whole seconds, and an export may begin at an earlier keyframe.
_CLOCK_TOLERANCE_SECONDS = 2.0
_MAX_PASS_SECONDS = 1200  # no track is longer


class Match(NamedTuple):
    """A track that named someone."""

    search: audit.Event
    columns: dict[str, Any]  # of its sighting
    min_target: float = 0  # the strictest false match target at which a job's track names them


def resolve_subjects(db: sa.Connection, matches: Sequence[Match]) -> list[tuple[str, Match]]:
    """Pairs each match with its person's current opaque id. It follows a merge, and skips a person who was erased."""
    subject_ids = catalog.resolve_aliases(db, {match.search.subject_ref or "" for match in matches})
    enrolled = catalog.find_people(db, subject_ids.values())
    pairs = ((subject_ids[match.search.subject_ref or ""], match) for match in matches)
    return [(subject_id, match) for subject_id, match in pairs if subject_id in enrolled]


def store_matches(db: sa.Connection, gallery_id: str, matches: Sequence[Match]) -> int:
    """Stores one job's or camera's matches, with their audit rows. Returns how many were skipped as repeats.

    The caller holds the gallery's lock: see `catalog.lock_gallery`.
    """
    if not (resolved := resolve_subjects(db, matches)):
        return 0
    first_number = allocate_number(db, len(resolved))  # its lock also orders two jobs that saw the same pass
    job = db.execute(sa.select(jobs).where(jobs.c.id == matches[0].columns.get("job"))).first()
    now, rows = time.time(), []
    for number, (subject_id, (search, columns, _)) in enumerate(resolved, first_number):
        at, duration = columns["at"], columns["end"] - columns["start"]
        ids = {"gallery_id": gallery_id, "subject_id": subject_id, "search_id": search.id, "number": number}
        times = {"created_at": now, "first_at": at, "last_at": None if at is None else at + duration}
        sort_time = job.created_at + columns["start"] if job and at is None else at
        rows.append({"direction": None, "heading": None} | columns | ids | times | {"sort_time": sort_time})
    repeated_ids = _merge_repeats(db, rows, job)
    probes.erase_probes(db, repeated_ids)
    searches = {match.search.id: match.search for _, match in resolved if match.search.id not in repeated_ids}
    if new_rows := [row for row in rows if row["search_id"] in searches]:
        db.execute(sightings.insert(), new_rows)
    for search_ids in batched(list(searches), _PAGE_SIZE, strict=False):
        # A job that a restore has made unfinished again finds its rows in the audit log, which was carried over.
        logged_ids = set(db.scalars(sa.select(audit_table.c.id).where(audit_table.c.id.in_(search_ids))))
        new_searches = (searches[search_id] for search_id in search_ids if search_id not in logged_ids)
        audit.record_events(db, [replace(search, sighted_at=now) for search in new_searches])
    return len(repeated_ids)


def _merge_repeats(db: sa.Connection, rows: Sequence[dict[str, Any]], job: sa.Row[Any] | None) -> set[str]:
    """Returns the search ids of the `rows` whose pass is stored already, from another recording of the same source.

    The stored sighting keeps its id, and so its reviews. It takes the repeat's direction, if that has one.
    """
    source = job.source if job else rows[0]["camera"]
    if source is None or rows[0]["at"] is None:
        return set()
    query = sa.select(sightings).outerjoin_from(sightings, jobs, jobs.c.id == sightings.c.job)
    query = query.where(
        sightings.c.gallery_id == rows[0]["gallery_id"],
        sightings.c.sort_time.between(rows[0]["at"] - _MAX_PASS_SECONDS, rows[-1]["at"] + _MAX_PASS_SECONDS),
        sightings.c.at.is_not(None),
        source == _SOURCE,
        jobs.c.scope == (job.scope if job else None),
        sightings.c.job.is_distinct_from(job.id if job else None),
    )
    stored_by_subject = defaultdict(list)
    for stored_row in db.execute(query.order_by(sightings.c.sort_time)).mappings():
        stored_by_subject[stored_row["subject_id"]].append(dict(stored_row))
    repeated_ids, redirected_ids = set(), []
    for row in rows:
        if not (stored := _find_same_pass(row, stored_by_subject[row["subject_id"]])):
            continue
        repeated_ids.add(row["search_id"])
        changes = {
            "first_at": min(stored["first_at"], row["first_at"]),
            "last_at": max(stored["last_at"], row["last_at"]),
            "direction": row["direction"] or stored["direction"],
        }
        if changes["direction"] != stored["direction"]:
            redirected_ids.append(stored["search_id"])
        if not changes.items() <= stored.items():
            stored |= changes
            db.execute(sightings.update().where(sightings.c.number == stored["number"]), changes)
    feed.publish_sighting_changes(db, "sighting_update", redirected_ids)
    return repeated_ids


def _find_same_pass(row: dict[str, Any], stored_rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The one of `stored_rows`, which are one person's in order of time, that shows the same pass as `row`."""

    def measure_overlap(stored: dict[str, Any]) -> float:
        return float(min(row["last_at"], stored["last_at"]) - max(row["first_at"], stored["first_at"]))

    def is_same_pass(stored: dict[str, Any]) -> bool:
        """Within the clocks' error, only a person who turned back can have made two passes."""
        is_return = None not in (row["heading"], stored["heading"]) and math.cos(row["heading"] - stored["heading"]) < 0
        return measure_overlap(stored) > (_CLOCK_TOLERANCE_SECONDS if is_return else -_CLOCK_TOLERANCE_SECONDS)

    start, end = (
        bisect_left(stored_rows, row["at"] + sign * _MAX_PASS_SECONDS, key=itemgetter("at")) for sign in (-1, 1)
    )
    return max(filter(is_same_pass, stored_rows[start:end]), key=measure_overlap, default=None)


def erase_sightings(db: sa.Connection, search_ids: Collection[str]) -> None:
    """Deletes the sightings and probes of `search_ids`, and removes every person from their audit rows."""
    db.execute(sightings.delete().where(sightings.c.search_id.in_(search_ids)))
    selected = audit_table.c.search_id.in_(search_ids)
    # The lock waits for any review in progress, so that the last statement redacts its row too.
    rows = db.execute(sa.select(*audit_table.c["id", "details"]).where(selected).with_for_update()).all()
    for row_id, details in rows:
        if details.pop("candidates", None):
            db.execute(audit_table.update().where(audit_table.c.id == row_id).values(details=details))
    db.execute(audit_table.update().where(selected).values(subject_ref=None, walk_id=None, sighted_at=None))
    probes.erase_probes(db, search_ids)
    store.detach_searches(db, search_ids)


def list_sightings(
    db: sa.Connection, gallery_names: Collection[str] | None, query: SightingsQuery
) -> list[dict[str, Any]]:
    """Returns a page of the sightings in `gallery_names`, or in any gallery if that is None, latest first."""
    return _read_page(db, SELECT.where(build_condition(gallery_names, query)), query.cursor, query.limit + 1)


def build_condition(gallery_names: Collection[str] | None, query: SightingsFilter) -> sa.ColumnElement[bool]:
    filters: list[tuple[sa.ColumnElement[Any], str | None]] = [
        (subjects.c.subject, query.subject),
        (sightings.c.job, query.job),
        (sightings.c.camera, query.camera),
        (_SOURCE, query.source),
        (sightings.c.direction, query.direction),
        (_VERDICT, query.verdict),
    ]
    conditions = [column == value for column, value in filters if value is not None]
    if gallery_names is not None:
        conditions.append(galleries.c.name.in_(gallery_names))
    if query.search_id:
        conditions.append(sightings.c.search_id.in_(query.search_id))
    if query.since:
        conditions.append(sightings.c.at >= query.since.timestamp())
    if query.until:
        conditions.append(sightings.c.at <= query.until.timestamp())
    return sa.and_(sa.true(), *conditions)


def count_verdicts(db: sa.Connection) -> Counter[tuple[str, str, str]]:
    """The number of reviewed sightings, by gallery id, camera and verdict."""
    is_review = (audit_table.c.action == "review") & (audit_table.c.sighted_at > 0)
    reviewed = sa.select(*sightings.c["gallery_id", "camera"], _VERDICT.label("verdict")).where(
        sightings.c.search_id.in_(sa.select(audit_table.c.search_id).where(is_review))
    )
    columns = reviewed.subquery().c
    return Counter({row[:3]: row[3] for row in db.execute(sa.select(*columns, sa.func.count()).group_by(*columns))})


def find_latest(db: sa.Connection, **columns: str) -> dict[str, Any] | None:
    """The latest sighting with this `subject_id` or `camera` that has a time and is not rejected."""
    conditions = (sightings.c[column] == value for column, value in columns.items())
    statement = SELECT.where(*conditions, sightings.c.at.is_not(None), _VERDICT != "rejected")
    return next(iter(_read_page(db, statement, None, 1)), None)


def iterate_pages(database: Database, selection: str | sa.ColumnElement[bool]) -> Iterator[list[dict[str, Any]]]:
    """Yields the sightings of an opaque id or a condition, latest first. It holds no connection between pages."""
    statement = SELECT.where(sightings.c.subject_id == selection if isinstance(selection, str) else selection)
    cursor = None
    while True:
        with database.read() as db:
            rows = _read_page(db, statement, cursor, _PAGE_SIZE)
        if not rows:
            return
        cursor = rows[-1]["cursor"]
        yield rows


def _read_page(db: sa.Connection, statement: sa.Select[Any], cursor: str | None, limit: int) -> list[dict[str, Any]]:
    order = sightings.c["sort_time", "number"]
    if cursor is not None:
        sort_time, number = cursor.split("_")
        statement = statement.where(sa.tuple_(*order) < (float(sort_time), int(number)))
    rows = db.execute(statement.order_by(*map(sa.desc, order)).limit(limit)).mappings().all()
    return [row | {"cursor": f"{row['sort_time']!r}_{row['number']}"} for row in audit.attach_reviews(db, rows)]

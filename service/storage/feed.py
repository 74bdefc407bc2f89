"""Adds corrections and finished jobs to the feed, in the transaction that causes them. `events` reads the feed."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any, Literal

import sqlalchemy as sa

from gaitdef.gallery.storage.history import BATCH_SIZE, SUBJECT_ERASURES
from gaitdef.gallery.storage.schema import galleries, history
from gaitdef.service.schemas.streams import Erasure
from gaitdef.service.storage.counters import allocate_number
from gaitdef.service.storage.schema import audit, feed, sightings


def publish_job(db: sa.Connection, gallery: str, job_id: str) -> None:
    _insert_rows(db, [{"type": "job", "gallery": gallery, "reference": job_id}])


def publish_sighting_changes(
    db: sa.Connection, event_type: Literal["review", "sighting_update"], search_ids: Collection[str] | sa.Select[Any]
) -> None:
    """Publishes an event for each of `search_ids` that is a sighting's."""
    query = sa.select(galleries.c.name.label("gallery"), sightings.c.search_id.label("reference"))
    rows = db.execute(query.join_from(sightings, galleries).where(sightings.c.search_id.in_(search_ids))).mappings()
    _insert_rows(db, [{**row, "type": event_type} for row in rows])


@contextmanager
def publish_erasures(db: sa.Connection) -> Iterator[None]:
    """Publishes each erasure of a person or a gallery that the history gains during the block."""
    last_number = db.scalar(sa.select(sa.func.max(history.c.number))) or 0
    yield
    query = sa.select(*history.c["action", "gallery", "gallery_id", "subject_id"]).where(history.c.number > last_number)
    erased_galleries = db.execute(query.where(history.c.action == "erase_gallery")).all()
    erasures = [Erasure(gallery=entry.gallery, whole_gallery=True) for entry in erased_galleries]
    remains = sa.func.coalesce(history.c.gallery_id, "").not_in([entry.gallery_id or "-" for entry in erased_galleries])
    subject_ids = defaultdict(list)
    for entry in db.execute(query.where(history.c.action.in_(SUBJECT_ERASURES), remains)):
        subject_ids[entry.gallery].append(entry.subject_id)
    for gallery, erased_ids in subject_ids.items():
        erasures += _describe_erasures(db, gallery, erased_ids)
    _insert_rows(db, [{"type": "erasure", "gallery": item.gallery, "data": item.model_dump()} for item in erasures])


def _describe_erasures(db: sa.Connection, gallery: str, subject_ids: Sequence[str]) -> Iterator[Erasure]:
    """The sightings and aliases are already deleted, so their ids come from the audit log and the history."""
    opaque_ids = dict.fromkeys(subject_ids)
    merges = sa.select(history).where(history.c.gallery == gallery, history.c.action == "merge")
    for merge in db.execute(merges.order_by(history.c.number.desc())):
        if merge.successor_id in opaque_ids:
            opaque_ids[merge.subject_id] = None
    # Any condition on the gallery would make SQLite read all of its audit rows, and not only those of sightings.
    searches = sa.select(audit.c.id).where(audit.c.sighted_at > 0, audit.c.action == "identify")
    for subject_refs in batched(opaque_ids, BATCH_SIZE, strict=False):
        search_ids = db.scalars(searches.where(audit.c.subject_ref.in_(subject_refs))).all()
        for start in range(0, len(search_ids) or 1, BATCH_SIZE):
            batch = list(search_ids[start : start + BATCH_SIZE])
            yield Erasure(gallery=gallery, subject_refs=list(subject_refs), search_ids=batch)


def _insert_rows(db: sa.Connection, rows: Sequence[dict[str, Any]]) -> None:
    if rows:
        numbered = [row | {"number": number} for number, row in enumerate(rows, allocate_number(db, len(rows)))]
        db.execute(feed.insert().values(created_at=time.time()), numbered)

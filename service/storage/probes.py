"""Probes that are kept for review: the silhouettes and one still of a match or a near miss.

A row of `probes` decides what may be read. Deleting it leaves its row of `probe_contents` unreachable, and
`erase_garbage` then deletes that in small batches. So erasing a person with many probes fits in the disk reserve.
"""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, NamedTuple

import sqlalchemy as sa

from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.encryption import get_keyring
from gaitdef.gallery.storage.history import BATCH_SIZE
from gaitdef.gallery.storage.schema import galleries, subjects
from gaitdef.service.schemas.accountability import PendingQuery
from gaitdef.service.storage.audit import Event
from gaitdef.service.storage.schema import audit, probe_contents, probes

# Each limit applies to the searches of one key in one gallery, so that no key can displace another's probes.
MAX_PROBES = 20_000  # the latest. The other limits apply to each source
MAX_MATCHES_PER_SUBJECT = 100  # the latest. A confirmed near miss counts as a match
MAX_NEAR_MISSES_PER_SUBJECT = 3  # those with the lowest cohort ratio
MAX_NEAR_MISSES = 100
_GARBAGE_BATCH_SIZE = 16  # probes per transaction
_SAME_PASS_SECONDS = 2.0  # between the times that two overlapping recordings give for one pass

_RETENTION_SECONDS = galleries.c.review_days * 86_400
_IS_NEAR_MISS = ~probes.c.is_match & ~probes.c.is_confirmed
_IS_EXPIRED = (probes.c.gallery_id == galleries.c.id) & (
    probes.c.created_at <= sa.bindparam("now", type_=sa.Double) - _RETENTION_SECONDS
)
_SELECT_EXPIRED = sa.select(probes.c.search_id).where(_IS_EXPIRED)
_SELECT_ORPHANS = sa.select(probe_contents.c.search_id).where(
    ~sa.exists().where(probes.c.search_id == probe_contents.c.search_id)
)
_PROBE_COUNT, _CONTENT_COUNT = (
    sa.select(sa.func.count()).select_from(table).scalar_subquery() for table in (probes, probe_contents)
)
# Every worker runs this twice a second, so it reads only indexes. Each probe has a row of contents, so the counts show
# whether there is an orphan.
_HAS_GARBAGE = sa.select(
    sa.select(galleries.c.id).where(sa.exists().where(_IS_EXPIRED)).exists() | (_CONTENT_COUNT > _PROBE_COUNT)
)


class ProbeContent(NamedTuple):
    masks: bytes  # see `Walk.to_bytes`
    still: bytes | None  # a JPEG. None if the probe came as masks
    height: float | None  # see `Walk.height`


@dataclass(frozen=True)
class Probe:
    search: Event  # with at least one candidate
    content: ProbeContent
    cohort_ratio: float
    at: float | None = None  # the time of the walk, if it is known


class _Group(NamedTuple):
    """The columns by which probes are grouped for their limits."""

    gallery_id: str
    key: str
    source: str | None
    subject_id: str

    def build_conditions(self, *columns: str) -> list[sa.ColumnElement[bool]]:
        return [probes.c[column] == getattr(self, column) for column in columns]


def keep_probes(db: sa.Connection, gallery_id: str, new_probes: Iterable[Probe]) -> None:
    """Stores `new_probes` within the limits. It follows a merge since the search, and skips a person who was erased.

    The caller holds the gallery's lock: see `catalog.lock_gallery`.
    """
    for probe in new_probes:
        search, content, now = probe.search, probe.content, time.time()
        subject_ref = search.details["candidates"][0]["subject_ref"]
        group = _Group(gallery_id, search.key, search.source, catalog.resolve_aliases(db, [subject_ref])[subject_ref])
        if not _should_keep(db, group, probe):
            continue
        row = {"search_id": search.id, "is_match": search.outcome == "match", "cohort_ratio": probe.cohort_ratio}
        db.execute(probes.insert().values(**group._asdict(), **row, at=probe.at or now, created_at=now))
        if search.id not in _enforce_limits(db, group):
            encrypt = get_keyring(db).encrypt_bytes
            encrypted = content._replace(masks=encrypt(content.masks), still=content.still and encrypt(content.still))
            db.execute(probe_contents.insert().values(**encrypted._asdict(), search_id=search.id, search=vars(search)))


def _should_keep(db: sa.Connection, group: _Group, probe: Probe) -> bool:
    """False if `review_days` is now 0, the person is erased, or a near miss repeats a pass that is kept already."""
    query = sa.select(subjects.c.id).join(galleries).where(subjects.c.id == group.subject_id, _RETENTION_SECONDS > 0)
    if probe.search.outcome != "match" and probe.at is not None and group.source is not None:
        is_same_pass = probes.c.at.between(probe.at - _SAME_PASS_SECONDS, probe.at + _SAME_PASS_SECONDS)
        is_as_near = probes.c.cohort_ratio <= probe.cohort_ratio  # or a companion could displace a missed person
        is_kept_already = sa.exists().where(is_same_pass, is_as_near, *group.build_conditions("subject_id", "source"))
        query = query.where(~is_kept_already)
    return db.scalar(query) is not None


def _enforce_limits(db: sa.Connection, group: _Group) -> list[str]:
    """Deletes the probes that exceed a limit of `group`, and returns their search ids."""
    latest = sa.select(probes.c.number).order_by(probes.c.number.desc())
    best = sa.select(probes.c.number).where(_IS_NEAR_MISS).order_by(*probes.c["cohort_ratio", "number"])
    of_subject = group.build_conditions("subject_id", "key", "source")
    excesses = (
        latest.where(*of_subject, ~_IS_NEAR_MISS).offset(MAX_MATCHES_PER_SUBJECT),
        best.where(*of_subject).offset(MAX_NEAR_MISSES_PER_SUBJECT),
        best.where(*group.build_conditions("gallery_id", "key", "source")).offset(MAX_NEAR_MISSES),
        latest.where(*group.build_conditions("gallery_id", "key")).offset(MAX_PROBES),
    )
    deletion = probes.delete().returning(probes.c.search_id)
    return [search_id for excess in excesses for search_id in db.scalars(deletion.where(probes.c.number.in_(excess)))]


def demote_matches(db: sa.Connection, search_ids: Collection[str]) -> None:
    """Turns the probes of matches that were never recorded into near misses."""
    for batch in batched(search_ids, BATCH_SIZE, strict=False):
        demotion = probes.update().where(probes.c.search_id.in_(batch)).values(is_match=False)
        for group in set(map(_Group._make, db.execute(demotion.returning(*probes.c[_Group._fields])))):
            _enforce_limits(db, group)


def assign_probe(db: sa.Connection, search_id: str, subject_id: str, *, is_confirmed: bool) -> None:
    db.execute(
        probes.update().where(probes.c.search_id == search_id).values(subject_id=subject_id, is_confirmed=is_confirmed)
    )


def erase_probes(db: sa.Connection, search_ids: Collection[str]) -> None:
    for batch in batched(search_ids, BATCH_SIZE, strict=False):
        db.execute(probes.delete().where(probes.c.search_id.in_(batch)))


def has_garbage(db: sa.Connection) -> bool:
    return bool(db.scalar(_HAS_GARBAGE, {"now": time.time()}))


def erase_garbage(db: sa.Connection) -> None:
    """Deletes one batch of the expired probes, and of the contents whose probes are gone."""
    erase_probes(db, db.scalars(_SELECT_EXPIRED.limit(_GARBAGE_BATCH_SIZE), {"now": time.time()}).all())
    orphan_ids = db.scalars(_SELECT_ORPHANS.limit(_GARBAGE_BATCH_SIZE)).all()
    db.execute(probe_contents.delete().where(probe_contents.c.search_id.in_(orphan_ids)))


def _select_unexpired(*columns: Any) -> sa.Select[Any]:
    return (
        sa.select(*columns).join_from(probes, galleries).where(probes.c.created_at > time.time() - _RETENTION_SECONDS)
    )


def _select_content(search_id: str, *columns: Any) -> sa.Select[Any]:
    query = _select_unexpired(*columns).join(probe_contents, probe_contents.c.search_id == probes.c.search_id)
    return query.where(probes.c.search_id == search_id)


def is_kept(db: sa.Connection, search_id: str) -> bool:
    return db.scalar(_select_content(search_id, probes.c.number)) is not None


def find_content(db: sa.Connection, search_id: str) -> ProbeContent | None:
    """Returns None if the probe is not kept, or was encrypted with a data key that this process lacks."""
    row = db.execute(_select_content(search_id, *probe_contents.c["masks", "still", "height"])).first()
    decrypt = get_keyring(db).decrypt_bytes
    if row is None or (masks := decrypt(row.masks)) is None:
        return None
    return ProbeContent(masks, row.still and decrypt(row.still), row.height)


def find_near_miss(db: sa.Connection, search_id: str) -> Event | None:
    """Returns the search of a near miss. That of a job or a camera enters the audit log only when it is reviewed."""
    if not (fields := db.scalar(_select_content(search_id, probe_contents.c.search).where(~probes.c.is_match))):
        return None
    search = Event(**fields)
    details = search.details | {"reason": search.details["reason"] or "weak_match"}  # see `demote_matches`
    return replace(search, outcome="unknown", subject_ref=None, walk_id=None, details=details)


def _select_items() -> sa.Select[Any]:
    return _select_unexpired(
        probes.c.number.label("cursor"),
        *probes.c["search_id", "at", "source", "is_confirmed"],
        *subjects.c["subject", "name"],
        sa.case((probes.c.is_match, "match"), else_="unknown").label("decision"),
        (probes.c.created_at + _RETENTION_SECONDS).label("expires_at"),
    ).join(subjects, subjects.c.id == probes.c.subject_id)


def list_pending(db: sa.Connection, gallery_id: str, query: PendingQuery) -> tuple[catalog.Rows, int]:
    """Returns a page of the probes that await a verdict, newest first, and their number on all pages."""
    is_recorded = sa.exists().where(audit.c.id == probes.c.search_id)  # a job's matches are not, until it ends
    statement = _select_items().where(
        probes.c.gallery_id == gallery_id, ~probes.c.is_confirmed, ~probes.c.is_match | is_recorded
    )
    for name, value in query.model_dump(include={"subject", "source", "decision"}, exclude_none=True).items():
        statement = statement.where(statement.selected_columns[name] == value)
    total = db.execute(statement.with_only_columns(sa.func.count())).scalar_one()
    if query.cursor is not None:
        statement = statement.where(probes.c.number < query.cursor)
    return db.execute(statement.order_by(probes.c.number.desc()).limit(query.limit + 1)).mappings().all(), total


def list_subject_probes(db: sa.Connection, subject_id: str) -> catalog.Rows:
    statement = _select_items().where(probes.c.subject_id == subject_id)
    return db.execute(statement.order_by(probes.c.number.desc())).mappings().all()

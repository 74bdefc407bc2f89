"""The history: every erasure, merge and rename, in order. Restores replay it, and bulk enrolment is checked against it.

An entry names a subject or a walk twice: by opaque id, and by a keyed hash of the caller's id or of the silhouettes.
The hash finds the same person if a restore dropped them and they were enrolled again under a new opaque id.
Only `details` holds personal data. It is cleared when a later entry supersedes it, and when the person is erased.
"""

import time
from collections.abc import Collection, Iterable, Mapping
from itertools import batched
from typing import Any, Literal

import sqlalchemy as sa

from gaitdef.gallery.errors import Conflict
from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.encryption import get_keyring
from gaitdef.gallery.storage.schema import PAGE_SIZE, aliases, generate_id, history, removals, subjects, walks

Action = Literal[
    "erase_gallery", "erase_subject", "expire_subject", "erase_walk", "update_walk", "change_id", "merge", "rename"
]
IDENTITY_ACTIONS = ("change_id", "merge", "rename")  # their `details` are the successor's `subject` and `name`
SUBJECT_ERASURES = ("erase_subject", "expire_subject")
BATCH_SIZE = 500
_HASHED_FIELDS = ("subject", "successor", "walk")
_OPTIONAL_COLUMNS = ("subject_id", "successor_id", "walk_id", "details")


def compute_hmacs(db: sa.Connection, gallery: str, value: str) -> list[str]:
    """Returns every keyed hash under which the subject id or walk digest `value` may have been recorded."""
    return get_keyring(db).compute_hmacs(f"{gallery}/{value}")


def record_entries(
    db: sa.Connection, action: Action, gallery: str, gallery_id: str, entries: Iterable[Mapping[str, Any]]
) -> None:
    """Appends `entries`. An entry's `subject`, `successor` and `walk` (a digest) are stored only as keyed hashes."""

    def build_row(entry: Mapping[str, Any]) -> dict[str, Any]:
        row = {column: entry.get(column) for column in _OPTIONAL_COLUMNS}
        for name in _HASHED_FIELDS:
            row[f"{name}_hmac"] = next(iter(compute_hmacs(db, gallery, entry[name])), None) if name in entry else None
        return row | {"id": generate_id(), "padding": row["details"] and bytes(PAGE_SIZE)}

    insertion = history.insert().values(at=time.time(), action=action, gallery=gallery, gallery_id=gallery_id)
    for batch in batched(entries, BATCH_SIZE, strict=False):
        db.execute(insertion, list(map(build_row, batch)))


def clear_details(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> None:
    db.execute(history.update().where(history.c.padding.is_not(None), *conditions).values(padding=None, details=None))


def concerns_subjects(db: sa.Connection, subject_ids: Collection[str]) -> sa.ColumnElement[bool]:
    """Returns the condition that an entry is about one of `subject_ids`, or about anyone merged into them."""
    merged_ids = db.scalars(sa.select(aliases.c.id).where(aliases.c.subject_id.in_(subject_ids)))
    return history.c.subject_id.in_([*subject_ids, *merged_ids])


def check_subject(db: sa.Connection, gallery: str, subject: str) -> None:
    """Raises `Conflict` if the last holder of the unused id `subject` was erased, merged or given another id."""
    entries = sa.select(history).where(
        history.c.action.in_(IDENTITY_ACTIONS + SUBJECT_ERASURES), _is_since_gallery_erasure(gallery)
    )
    hmacs = compute_hmacs(db, gallery, subject)
    has_id = history.c.subject_hmac.in_(hmacs) | history.c.successor_hmac.in_(hmacs)
    entry = db.execute(entries.where(has_id).order_by(history.c.number.desc()).limit(1)).first()
    if entry is None or entry.successor_hmac in hmacs:
        return
    while entry and entry.action in IDENTITY_ACTIONS:
        later_entries = entries.where(history.c.subject_hmac == entry.successor_hmac, history.c.number > entry.number)
        entry = db.execute(later_entries.order_by(history.c.number).limit(1)).first()
    if entry:
        raise Conflict("subject_erased", "The person with this id was erased, so nothing was enrolled.")
    raise Conflict(
        "id_changed",
        "The person with this id was merged or given another id, so nothing was enrolled. Use their current id.",
    )


def check_walk(db: sa.Connection, gallery: str, subject_id: str, digest: str) -> None:
    """Raises `Conflict` if the walk `digest` was erased, unless from someone else who is still enrolled."""
    erasures = sa.select(history.c.subject_id).where(
        history.c.walk_hmac.in_(compute_hmacs(db, gallery, digest)),
        history.c.action == "erase_walk",
        _is_since_gallery_erasure(gallery),
    )
    former_owners = set(catalog.resolve_aliases(db, db.scalars(erasures).all()).values())
    if subject_id in former_owners or former_owners.difference(catalog.find_people(db, former_owners)):
        raise Conflict("walk_erased", "This walk was erased, or has expired, so nothing was enrolled.")


def trace_walks(
    db: sa.Connection, gallery: catalog.GalleryState, walk_ids: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Returns the current subject of each of `walk_ids` that is enrolled, and the ids of those that were erased.

    A walk that a merge dropped as a duplicate is traced to the copy that was kept.
    """
    enrolled = sa.select(walks.c.id, subjects.c.subject).join(subjects).where(walks.c.gallery_id == gallery.id)
    owners = {row.id: row.subject for row in db.execute(enrolled.where(walks.c.id.in_(walk_ids)))}
    entries = db.execute(sa.select(history).where(history.c.gallery == gallery.name, history.c.walk_id.in_(walk_ids)))
    erased = set(
        db.scalars(
            sa.select(removals.c.walk_id).where(removals.c.gallery_id == gallery.id, removals.c.walk_id.in_(walk_ids))
        )
    )
    for entry in entries.all():
        if entry.action == "erase_walk":
            erased.add(entry.walk_id)
        elif entry.walk_id not in owners:
            subject_id = catalog.resolve_aliases(db, [entry.subject_id])[entry.subject_id]
            if find_walk(db, gallery.name, subject_id, entry.walk_hmac):
                owners[entry.walk_id] = catalog.find_people(db, [subject_id])[subject_id].subject
    return owners, sorted(erased - owners.keys())


def find_walk(db: sa.Connection, gallery: str, subject_id: str, walk_hmac: str | None) -> sa.Row[Any] | None:
    """Returns the row of the subject's walk whose digest has the keyed hash `walk_hmac`."""
    rows = db.execute(sa.select(walks).where(walks.c.subject_id == subject_id)).all()
    return next((row for row in rows if walk_hmac in compute_hmacs(db, gallery, row.digest)), None)


def _is_since_gallery_erasure(gallery: str) -> sa.ColumnElement[bool]:
    """A gallery that is erased and created again starts with no restrictions on enrolment."""
    erasures = history.alias("erasures")
    latest = sa.select(sa.func.coalesce(sa.func.max(erasures.c.number), 0)).where(
        erasures.c.gallery == gallery, erasures.c.action == "erase_gallery"
    )
    return history.c.number > latest.scalar_subquery()

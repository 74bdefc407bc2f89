"""Changes to who is enrolled. Each runs in the caller's transaction, with its history entry and audit row."""

import math
import time
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.errors import Conflict
from gaitdef.gallery.storage import catalog, history, schema, vectors
from gaitdef.gallery.storage.database import build_upsert, insert_if_absent
from gaitdef.gallery.storage.schema import (
    aliases,
    compute_subject_digest,
    embeddings,
    galleries,
    generate_id,
    removals,
    subjects,
    templates,
    walks,
)
from gaitdef.gallery.storage.vectors import erase_packs

MAX_CONFIRMED_WALKS = 5  # that reviews may add for one subject and source
_NOT_FROM_REVIEW = {"reviewer": None, "search_id": None}
_NEXT_VERSION = {"version": galleries.c.version + 1}
_WALKS_WITH_CONSENT = sa.select(walks, templates.c.consent).join_from(walks, templates)
_HISTORY = schema.history.c


@dataclass(frozen=True, kw_only=True)
class NewWalk:
    masks: bytes
    digest: str
    frames: int
    fingerprint: str
    reference: Reference
    source: str | None = None
    segmenter: str | None = None
    consent: str | None = None
    expires_at: float | None = None
    reviewer: str | None = None  # the name of the key whose review of the search `search_id` adds the walk
    search_id: str | None = None
    check_history: bool = False  # refuse a walk that was erased, and an id that was erased or changed
    # These two apply if the subject has this walk already.
    may_hasten_expiry: bool = False
    retimes: Callable[[bytes], bool] = lambda _: False  # given the stored masks: should new times replace theirs?


@dataclass(frozen=True)
class Stored:
    subject_id: str
    walk_id: str


class Enrolled(NamedTuple):
    stored: Stored
    is_new: bool
    changed: list[str]  # the details of a repeated walk that were replaced, by their options' names


def set_gallery(db: sa.Connection, gallery: str, **settings: float | None) -> None:
    """Sets the columns in `settings`, and creates the gallery if it does not exist."""
    insertion = _build_gallery_insert(db, gallery, version=0, **settings)
    db.execute(
        insertion.on_conflict_do_update(index_elements=["name"], set_=settings or {"version": galleries.c.version})
    )


def enrol_walks(db: sa.Connection, gallery: str, subject: str, walk: NewWalk, name: str | None = None) -> Enrolled:
    """Stores `walk` for `subject`. A duplicate walk keeps its id, and is updated with any details given."""
    # One statement creates the gallery or locks it, so that no deletion can come between the two.
    statement = _build_gallery_insert(db, gallery, version=1).on_conflict_do_update(
        index_elements=["name"], set_=_NEXT_VERSION
    )
    gallery_id, version = db.execute(statement.returning(galleries.c.id, galleries.c.version)).one()
    version_columns = {"gallery_id": gallery_id, "version": version}
    digest = compute_subject_digest(gallery_id, subject)
    unused_id = generate_id()
    db.execute(insert_if_absent(db, subjects).values(**version_columns, id=unused_id, digest=digest, subject=subject))
    subject_id = catalog.get_subject_id(db, gallery_id, subject)
    if walk.check_history and subject_id == unused_id:
        history.check_subject(db, gallery, subject)
    if name is not None:
        _set_initial_name(db, subject_id, name)

    same_walk = _WALKS_WITH_CONSENT.add_columns(templates.c.masks)
    stored_walk = db.execute(same_walk.where(walks.c.subject_id == subject_id, walks.c.digest == walk.digest)).first()
    if stored_walk is not None:
        changed = _update_walk(db, stored_walk, walk, version)
        if {"expires_at", "consent"}.intersection(changed):
            _record_terms(db, gallery, stored_walk.id, stored_walk.id)
            _update_inherited_terms(db, gallery, subject_id)
        return Enrolled(Stored(subject_id, stored_walk.id), False, changed)
    if walk.check_history:
        history.check_walk(db, gallery, subject_id, walk.digest)
    row = {"id": generate_id(), "subject_id": subject_id, "digest": walk.digest, "frames": walk.frames}
    details = {"source": walk.source, "expires_at": walk.expires_at, "created_at": time.time()}
    details |= {"segmenter": walk.segmenter, "reviewer": walk.reviewer, "search_id": walk.search_id}
    db.execute(walks.insert().values(**version_columns, **row, **details))
    db.execute(templates.insert().values(walk_id=row["id"], masks=walk.masks, consent=walk.consent))
    vectors.save_reference(db, str(row["id"]), walk.fingerprint, walk.reference)
    return Enrolled(Stored(subject_id, str(row["id"])), True, [])


def add_confirmed_walk(db: sa.Connection, gallery: str, subject: str, walk: NewWalk) -> Enrolled:
    """Stores a reviewer's `walk` for an existing `subject`, under their consent and expiry.

    A walk that they have already is left unchanged. The caller holds an exclusive lock on the gallery.
    """
    subject_id = catalog.get_subject_id(db, catalog.get_state(db, gallery).id, subject)
    rows = db.execute(_WALKS_WITH_CONSENT.where(walks.c.subject_id == subject_id).order_by(walks.c.version)).all()
    for row in rows:
        if row.digest == walk.digest or row.search_id == walk.search_id:
            return Enrolled(Stored(subject_id, row.id), False, [])
    if sum(row.reviewer is not None and row.source == walk.source for row in rows) >= MAX_CONFIRMED_WALKS:
        raise Conflict(
            "too_many_walks",
            f"Reviews have already added {MAX_CONFIRMED_WALKS} walks of this person from this source, so nothing was "
            "changed. Erase one of those, or confirm this one without enrolling it.",
        )
    consent, expires_at = _merge_terms([row for row in rows if row.reviewer is None] or rows)
    return enrol_walks(db, gallery, subject, replace(walk, consent=consent, expires_at=expires_at))


def _update_inherited_terms(db: sa.Connection, gallery: str, subject_id: str) -> None:
    """Gives the walks that reviews added the current terms of the subject's other walks. One of those must exist."""
    rows = db.execute(_WALKS_WITH_CONSENT.where(walks.c.subject_id == subject_id).order_by(walks.c.version)).all()
    terms = _merge_terms([row for row in rows if row.reviewer is None])
    for row in rows:
        if row.reviewer is not None and (row.consent, row.expires_at) != terms:
            set_terms(db, row.id, *terms)
            _record_terms(db, gallery, row.id, row.id)


def _merge_terms(rows: Sequence[sa.Row[Any]]) -> tuple[str | None, float | None]:
    """Returns all the consent references of the walks in `rows`, and their earliest expiry."""
    references = dict.fromkeys(part for row in rows if row.consent for part in row.consent.split("; "))
    expiries = [row.expires_at for row in rows if row.expires_at is not None]
    return "; ".join(references) or None, min(expiries, default=None)


def detach_searches(db: sa.Connection, search_ids: Collection[str]) -> None:
    """Removes the link from each walk that a review added to its search. The walk stays enrolled."""
    db.execute(walks.update().where(walks.c.search_id.in_(search_ids)).values(search_id=None))


def _build_gallery_insert(db: sa.Connection, gallery: str, **columns: object) -> sqlite.Insert | postgresql.Insert:
    return build_upsert(db, galleries).values(id=generate_id(), name=gallery, created_at=time.time(), **columns)


def _set_initial_name(db: sa.Connection, subject_id: str, name: str) -> None:
    """Names a subject who has no name. A different name is refused, since it probably means a different person."""
    stored_name = db.scalar(sa.select(subjects.c.name).where(subjects.c.id == subject_id))
    if stored_name is None:
        set_name(db, subject_id, name)
    elif unicodedata.normalize("NFC", stored_name) != unicodedata.normalize("NFC", name):
        raise Conflict(
            "name_conflict",
            "This id belongs to someone with another name, so nothing was enrolled. Give a new person an id of their "
            "own. To add a walk to this one, leave the name out; to rename them, PATCH the subject.",
        )


def _update_walk(db: sa.Connection, stored_walk: sa.Row[Any], walk: NewWalk, version: int) -> list[str]:
    """Updates a stored walk with the details that were sent with it again, and lists those that changed."""
    expiry = math.inf if stored_walk.expires_at is None else stored_walk.expires_at
    if walk.expires_at is not None and walk.expires_at < expiry and not walk.may_hasten_expiry:
        raise Conflict(
            "expiry_conflict",
            "This walk is enrolled already, with a later expiry or none. Bringing that forward erases it sooner, "
            "which takes an admin key.",
        )
    if stored_walk.reviewer is not None:  # it is now enrolled directly, so withdrawing its review must not erase it
        db.execute(walks.update().where(walks.c.id == stored_walk.id).values(_NOT_FROM_REVIEW))
    changed = []
    for option, key in (("source", walks.c.id), ("expires_at", walks.c.id), ("consent", templates.c.walk_id)):
        if (value := getattr(walk, option)) not in (None, getattr(stored_walk, option)):
            db.execute(key.table.update().where(key == stored_walk.id).values({option: value}))
            changed.append(option)
    if walk.retimes(stored_walk.masks):
        # Other processes drop the old embedding as they would an erased walk, and then find the walk at a new version.
        _record_removals(db, stored_walk.gallery_id, version, {stored_walk.id: stored_walk.version})
        db.execute(walks.update().where(walks.c.id == stored_walk.id).values(version=version))
        db.execute(templates.update().where(templates.c.walk_id == stored_walk.id).values(masks=walk.masks))
        db.execute(embeddings.delete().where(embeddings.c.walk_id == stored_walk.id))
        vectors.save_reference(db, stored_walk.id, walk.fingerprint, walk.reference)
        changed.append("fps")
    return changed


def set_name(db: sa.Connection, subject_id: str, name: str | None) -> None:
    """Like `set_id` and `set_terms`, this writes the row and records nothing in the history."""
    db.execute(subjects.update().where(subjects.c.id == subject_id).values(name=name))


def set_id(db: sa.Connection, gallery_id: str, subject_id: str, subject: str) -> None:
    digest = compute_subject_digest(gallery_id, subject)
    db.execute(subjects.update().where(subjects.c.id == subject_id).values(subject=subject, digest=digest))


def set_terms(db: sa.Connection, walk_id: str, consent: str | None, expires_at: float | None) -> None:
    db.execute(walks.update().where(walks.c.id == walk_id).values(expires_at=expires_at))
    db.execute(templates.update().where(templates.c.walk_id == walk_id).values(consent=consent))


def rename_subject(db: sa.Connection, gallery: str, subject: str, name: str | None) -> str:
    """Sets or clears the display name. Returns the person's opaque id."""
    gallery_id, _ = _increment_version(db, gallery)
    subject_id = catalog.get_subject_id(db, gallery_id, subject)
    set_name(db, subject_id, name)
    _record_identity(db, "rename", gallery, subject, subject_id, subject_id)
    return subject_id


def change_id(db: sa.Connection, gallery: str, subject: str, new_subject: str) -> str:
    """Returns the person's opaque id, which stays the same."""
    gallery_id, _ = _increment_version(db, gallery)
    subject_id, digest = (
        catalog.get_subject_id(db, gallery_id, subject),
        compute_subject_digest(gallery_id, new_subject),
    )
    if db.scalar(sa.select(subjects.c.id).where(subjects.c.digest == digest, subjects.c.id != subject_id)):
        raise Conflict("subject_exists", "Someone else has that id. Choose another, or merge them if they are one.")
    set_id(db, gallery_id, subject_id, new_subject)
    _record_identity(db, "change_id", gallery, subject, subject_id, subject_id)
    return subject_id


def merge_subjects(db: sa.Connection, gallery: str, subject: str, into: str) -> str:
    """Moves the walks and sightings of `subject` to `into`, who keeps their id and any name. Returns its opaque id."""
    gallery_id, _ = _increment_version(db, gallery)
    source_id, target_id = (catalog.get_subject_id(db, gallery_id, name) for name in (subject, into))
    if source_id == target_id:
        raise Conflict("same_subject", "A person cannot be merged into themselves. Give the other id.")
    name = catalog.find_people(db, [source_id])[source_id].name
    db.execute(subjects.update().where(subjects.c.id == target_id, subjects.c.name.is_(None)).values(name=name))
    for table in _find_subject_tables(db):
        db.execute(table.update().where(table.c.subject_id == source_id).values(subject_id=target_id))
    db.execute(aliases.insert().values(id=source_id, subject_id=target_id))
    _record_identity(db, "merge", gallery, subject, source_id, target_id)
    ordered_walks = _WALKS_WITH_CONSENT.order_by(walks.c.version)
    target_walks = {row.digest: row for row in db.execute(ordered_walks.where(walks.c.subject_id == target_id))}
    for walk in db.execute(ordered_walks.where(walks.c.subject_id == source_id)).all():
        # Other processes drop the walk as if it were erased, and then find it under its new owner.
        _, version = _increment_version(db, gallery)
        _record_removals(db, gallery_id, version, {walk.id: walk.version})
        if kept := target_walks.get(walk.digest):
            _combine_terms(db, kept, walk)
            _record_terms(db, gallery, kept.id, walk.id)
        else:
            db.execute(walks.update().where(walks.c.id == walk.id).values(subject_id=target_id, version=version))
    db.execute(subjects.delete().where(subjects.c.id == source_id))  # cascades to the duplicate walks
    return target_id


def _find_subject_tables(db: sa.Connection) -> list[sa.TableClause]:
    """The tables other than `walks` whose `subject_id` is a foreign key. Reflection finds other packages' too."""
    if "subject_tables" not in db.info:
        db.info["subject_tables"] = [
            name
            for (_, name), foreign_keys in sa.inspect(db).get_multi_foreign_keys().items()
            if name != walks.name and any(key["referred_table"] == subjects.name for key in foreign_keys)
        ]
    return [sa.table(name, sa.column("subject_id")) for name in db.info["subject_tables"]]


def _combine_terms(db: sa.Connection, kept: sa.Row[Any], duplicate: sa.Row[Any]) -> None:
    """Gives the walk `kept` the earlier of the two expiries, both consent references, and a source if it has none."""
    set_terms(db, kept.id, *_merge_terms([kept, duplicate]))
    origin = {"source": kept.source or duplicate.source} | ({} if duplicate.reviewer else _NOT_FROM_REVIEW)
    db.execute(walks.update().where(walks.c.id == kept.id).values(origin))


def _record_identity(
    db: sa.Connection, action: history.Action, gallery: str, subject: str, subject_id: str, successor_id: str
) -> None:
    """Records that the person who was `subject` now has the id and name of the row `successor_id`."""
    row = db.execute(sa.select(*subjects.c["gallery_id", "subject", "name"]).where(subjects.c.id == successor_id)).one()
    history.clear_details(db, history.concerns_subjects(db, [successor_id]), _HISTORY.action != "update_walk")
    entry = {"subject_id": subject_id, "subject": subject, "successor_id": successor_id, "successor": row.subject}
    details = {"subject": row.subject, "name": row.name}
    history.record_entries(db, action, gallery, row.gallery_id, [entry | {"details": details}])


def _record_terms(db: sa.Connection, gallery: str, walk_id: str, recorded_id: str) -> None:
    """Records the consent and expiry of `walk_id` under `recorded_id`, which is its own id or a dropped duplicate's."""
    query = _WALKS_WITH_CONSENT.add_columns(subjects.c.subject).join(subjects, subjects.c.id == walks.c.subject_id)
    row = db.execute(query.where(walks.c.id == walk_id)).one()
    _clear_terms(db, gallery, [row])
    entry = {"subject_id": row.subject_id, "subject": row.subject, "walk_id": recorded_id, "walk": row.digest}
    details = {"consent": row.consent, "expires_at": row.expires_at}
    history.record_entries(db, "update_walk", gallery, row.gallery_id, [entry | {"details": details}])


def _clear_terms(db: sa.Connection, gallery: str, rows: Collection[sa.Row[Any]]) -> None:
    hmacs = [hmac for row in rows for hmac in history.compute_hmacs(db, gallery, row.digest)]
    is_owner = history.concerns_subjects(db, {row.subject_id for row in rows})
    history.clear_details(db, is_owner, _HISTORY.walk_hmac.in_(hmacs))


def erase_gallery(db: sa.Connection, gallery: str) -> None:
    gallery_id, _ = _increment_version(db, gallery)
    _record_erased_subjects(db, "erase_subject", gallery, gallery_id, subjects.c.gallery_id == gallery_id)
    history.clear_details(db, _HISTORY.gallery == gallery, _HISTORY.gallery_id == gallery_id)
    history.record_entries(db, "erase_gallery", gallery, gallery_id, [{}])
    db.execute(galleries.delete().where(galleries.c.id == gallery_id))


def erase_subject(db: sa.Connection, gallery: str, subject: str, walk_id: str | None = None) -> list[Stored]:
    """Erases the walk `walk_id` of `subject`, or if that is None, all their walks."""
    gallery_id, version = _increment_version(db, gallery)
    selected = walks.c.subject_id == catalog.get_subject_id(db, gallery_id, subject)
    if walk_id is not None:
        selected &= walks.c.id == walk_id
    if not (erased := _erase_walks(db, gallery, gallery_id, version, selected, "erase_subject")):
        raise catalog.create_walk_not_found()
    return erased


def erase_expired(db: sa.Connection, gallery: str, now: float) -> list[Stored]:
    gallery_id, version = _increment_version(db, gallery)
    is_expired = (walks.c.gallery_id == gallery_id) & (walks.c.expires_at <= now)
    return _erase_walks(db, gallery, gallery_id, version, is_expired, "expire_subject")


def _erase_walks(
    db: sa.Connection,
    gallery: str,
    gallery_id: str,
    version: int,
    selected: sa.ColumnElement[bool],
    subject_action: history.Action,
) -> list[Stored]:
    """Erases the `selected` walks. A subject with no walk left is erased, and recorded as `subject_action`."""
    rows = db.execute(walks.delete().where(selected).returning(*walks.c["subject_id", "id", "version", "digest"])).all()
    for batch in batched(rows, history.BATCH_SIZE, strict=False):
        _record_removals(db, gallery_id, version, {row.id: row.version for row in batch})
        _clear_terms(db, gallery, batch)
        people = catalog.find_people(db, {row.subject_id for row in batch})
        entries = (
            {
                "subject_id": row.subject_id,
                "subject": people[row.subject_id].subject,
                "walk_id": row.id,
                "walk": row.digest,
            }
            for row in batch
        )
        history.record_entries(db, "erase_walk", gallery, gallery_id, entries)
    for subject_ids in batched({row.subject_id for row in rows}, history.BATCH_SIZE, strict=False):
        has_no_walk = subjects.c.id.in_(subject_ids) & ~sa.exists().where(walks.c.subject_id == subjects.c.id)
        _record_erased_subjects(db, subject_action, gallery, gallery_id, has_no_walk)
        db.execute(subjects.delete().where(has_no_walk))
    return [Stored(row.subject_id, row.id) for row in rows]


def _record_erased_subjects(
    db: sa.Connection, action: history.Action, gallery: str, gallery_id: str, selected: sa.ColumnElement[bool]
) -> None:
    """Records the erasure of the `selected` subjects, and clears their details from the history."""
    rows = db.execute(sa.select(subjects.c.id.label("subject_id"), subjects.c.subject).where(selected)).all()
    for batch in batched(rows, history.BATCH_SIZE, strict=False):
        # Earlier holders of these ids count too: a restore may have dropped the person before they were enrolled again.
        hmacs = [hmac for row in batch for hmac in history.compute_hmacs(db, gallery, row.subject)]
        is_holder = _HISTORY.successor_hmac.in_(hmacs) | _HISTORY.subject_hmac.in_(hmacs) & _HISTORY.walk_id.is_not(
            None
        )
        history.clear_details(db, history.concerns_subjects(db, [row.subject_id for row in batch]) | is_holder)
        history.record_entries(db, action, gallery, gallery_id, (row._asdict() for row in batch))


def _record_removals(db: sa.Connection, gallery_id: str, version: int, removed: Mapping[str, int]) -> None:
    """`removed` gives, by walk id, the version at which each was enrolled."""
    erase_packs(db, gallery_id, removed.values())
    db.execute(
        removals.insert().values(gallery_id=gallery_id, version=version), [{"walk_id": walk_id} for walk_id in removed]
    )


def _increment_version(db: sa.Connection, gallery: str) -> tuple[str, int]:
    """Locks the gallery for this transaction and increments its version. Returns its id and new version."""
    row = db.execute(
        galleries.update()
        .where(galleries.c.name == gallery)
        .values(_NEXT_VERSION)
        .returning(galleries.c.id, galleries.c.version)
    ).first()
    if row is None:
        raise catalog.create_gallery_not_found()
    return row.id, row.version

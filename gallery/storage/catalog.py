"""Read-only queries of galleries, subjects and walks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from gaitdef.gallery.errors import NotFound
from gaitdef.gallery.storage.schema import aliases, compute_subject_digest, galleries, subjects, templates, walks

Rows = Sequence[sa.RowMapping]


@dataclass(frozen=True)
class GalleryState:
    id: str
    name: str
    version: int
    false_match_target: float | None
    review_days: float
    next_expiry: float | None


class Person(NamedTuple):
    subject: str  # the caller's id
    name: str | None


def _build_count_query(condition: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
    return sa.select(sa.func.count()).where(condition).scalar_subquery()


# Statements that every search runs are built once.
_SELECT_STATES = sa.select(
    *galleries.c["id", "name", "version", "false_match_target", "review_days"],
    sa.select(walks.c.expires_at)
    .where(walks.c.gallery_id == galleries.c.id, walks.c.expires_at.is_not(None))
    .order_by(walks.c.expires_at)
    .limit(1)
    .label("next_expiry"),
)
_SELECT_STATE = _SELECT_STATES.where(galleries.c.name == sa.bindparam("name"))
_SELECT_SUBJECT_ID = sa.select(subjects.c.id).where(subjects.c.digest == sa.bindparam("digest"))
_SELECT_PEOPLE = sa.select(*subjects.c["id", "subject", "name"]).where(
    subjects.c.id.in_(sa.bindparam("ids", expanding=True))
)
_SELECT_SUBJECTS = sa.select(
    subjects.c.version.label("cursor"),
    *subjects.c["subject", "name"],
    _build_count_query(walks.c.subject_id == subjects.c.id).label("walks"),
)
_SELECT_WALKS = sa.select(
    walks.c.version.label("cursor"),
    walks.c.id.label("walk_id"),
    *walks.c["frames", "source", "segmenter", "reviewer", "created_at", "expires_at"],
    templates.c.consent,
).join_from(walks, templates)


def create_gallery_not_found() -> NotFound:
    return NotFound("gallery", "Check its name with GET /galleries; enrolling a walk creates one.")


def create_subject_not_found() -> NotFound:
    return NotFound("subject", "Check the id against the gallery's subjects; enrolling a walk creates one.")


def create_walk_not_found() -> NotFound:
    return NotFound("walk", "List the subject's walks to see their ids.")


def get_state(db: sa.Connection, gallery: str) -> GalleryState:
    row = db.execute(_SELECT_STATE, {"name": gallery}).mappings().first()
    if row is None:
        raise create_gallery_not_found()
    return GalleryState(**row)


def list_states(db: sa.Connection) -> list[GalleryState]:
    return [GalleryState(**row) for row in db.execute(_SELECT_STATES).mappings()]


def get_version(db: sa.Connection, gallery_id: str) -> int:
    return db.scalar(sa.select(galleries.c.version).where(galleries.c.id == gallery_id)) or 0


def lock_gallery(db: sa.Connection, gallery_id: str) -> bool:
    """Takes a shared lock on the gallery's row until the transaction ends. False if the gallery does not exist."""
    return bool(db.scalar(sa.select(galleries.c.id).where(galleries.c.id == gallery_id).with_for_update(read=True)))


def lock_gallery_id(db: sa.Connection, gallery: str) -> str:
    """The gallery's id. It cannot be erased until this transaction ends."""
    if not lock_gallery(db, gallery_id := get_state(db, gallery).id):
        raise create_gallery_not_found()
    return gallery_id


def get_subject_id(db: sa.Connection, gallery_id: str, subject: str) -> str:
    """Returns the opaque id for the caller's id `subject`. Raises `NotFound` if it is not enrolled."""
    opaque_id: str | None = db.scalar(_SELECT_SUBJECT_ID, {"digest": compute_subject_digest(gallery_id, subject)})
    if opaque_id is None:
        raise create_subject_not_found()
    return opaque_id


def find_people(db: sa.Connection, subject_ids: Collection[str]) -> dict[str, Person]:
    """Returns the subjects in `subject_ids` who are still enrolled, keyed by opaque id."""
    return {row[0]: Person._make(row[1:]) for row in db.execute(_SELECT_PEOPLE, {"ids": list(subject_ids)})}


def list_opaque_ids(db: sa.Connection, subject_id: str) -> list[str]:
    """A person's opaque id, and those of the subjects who were merged into them."""
    return [subject_id, *db.scalars(sa.select(aliases.c.id).where(aliases.c.subject_id == subject_id))]


def resolve_aliases(db: sa.Connection, opaque_ids: Collection[str]) -> dict[str, str]:
    """Maps each of `opaque_ids` to that of the subject whom it was merged into, or else to itself."""
    merged = db.execute(sa.select(aliases).where(aliases.c.id.in_(opaque_ids))) if opaque_ids else ()
    return {opaque_id: opaque_id for opaque_id in opaque_ids} | {row.id: row.subject_id for row in merged}


def list_other_walks(db: sa.Connection, gallery_id: str, subject: str, digest: str, limit: int) -> list[str]:
    """The ids of a subject's latest walks, except the one with this digest."""
    query = sa.select(walks.c.id).join(subjects).where(subjects.c.digest == compute_subject_digest(gallery_id, subject))
    return list(db.scalars(query.where(walks.c.digest != digest).order_by(walks.c.version.desc()).limit(limit)))


def get_masks(db: sa.Connection, walk_id: str, subject_id: str | None = None) -> bytes:
    query = sa.select(templates.c.masks).join(walks).where(walks.c.id == walk_id)
    encoded_masks: bytes | None = db.scalar(
        query if subject_id is None else query.where(walks.c.subject_id == subject_id)
    )
    if encoded_masks is None:
        raise create_walk_not_found()
    return encoded_masks


def list_galleries(db: sa.Connection, names: Collection[str] | None, after: str, limit: int) -> Rows:
    """In order of name. Each row of a listing has a `cursor`, to pass as `after` for the rows that follow."""
    query = sa.select(
        galleries.c.name.label("cursor"),
        galleries.c.name.label("gallery"),
        *galleries.c["id", "false_match_target", "review_days", "created_at"],
        _build_count_query(subjects.c.gallery_id == galleries.c.id).label("subjects"),
        _build_count_query(walks.c.gallery_id == galleries.c.id).label("walks"),
    )
    if names is not None:
        query = query.where(galleries.c.name.in_(names))
    return _fetch_page(db, query, galleries.c.name, after, limit)


def list_subjects(
    db: sa.Connection, gallery_id: str, after: int, limit: int, only: Collection[int] | None = None
) -> Rows:
    """In order of enrolment. `only` , if given, restricts the result to those rows."""
    query = _SELECT_SUBJECTS.where(subjects.c.gallery_id == gallery_id)
    return _fetch_page(
        db, query if only is None else query.where(subjects.c.version.in_(only)), subjects.c.version, after, limit
    )


def describe_subject(db: sa.Connection, gallery_id: str, subject: str) -> sa.RowMapping:
    row = (
        db.execute(_SELECT_SUBJECTS.where(subjects.c.digest == compute_subject_digest(gallery_id, subject)))
        .mappings()
        .first()
    )
    if row is None:
        raise create_subject_not_found()
    return row


def list_walks(db: sa.Connection, subject_id: str, after: int, limit: int) -> Rows:
    return _fetch_page(db, _SELECT_WALKS.where(walks.c.subject_id == subject_id), walks.c.version, after, limit)


def describe_walk(db: sa.Connection, walk_id: str) -> sa.RowMapping:
    return db.execute(_SELECT_WALKS.where(walks.c.id == walk_id)).mappings().one()


def find_added_walk(db: sa.Connection, search_id: str) -> sa.Row[Any] | None:
    """The `id` and `subject_id` of the walk that a review of this search enrolled."""
    return db.execute(sa.select(*walks.c["id", "subject_id"]).where(walks.c.search_id == search_id)).first()


def list_all_walks(db: sa.Connection, gallery_id: str, after: int, limit: int) -> Rows:
    query = sa.select(
        walks.c.version.label("cursor"),
        walks.c.id.label("walk_id"),
        *walks.c["digest", "source", "segmenter", "subject_id"],
        subjects.c.subject,
    ).join_from(walks, subjects)
    return _fetch_page(db, query.where(walks.c.gallery_id == gallery_id), walks.c.version, after, limit)


def has_walk_by(db: sa.Connection, subject_id: str, segmenter: str) -> bool:
    return bool(
        db.scalar(sa.select(sa.exists().where(walks.c.subject_id == subject_id, walks.c.segmenter == segmenter)))
    )


def _fetch_page(
    db: sa.Connection,
    query: sa.Select[*tuple[Any, ...]],
    sort_column: sa.ColumnElement[Any],
    after: int | str,
    limit: int,
) -> Rows:
    return db.execute(query.where(sort_column > after).order_by(sort_column).limit(limit)).mappings().all()

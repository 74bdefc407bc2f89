"""The audit log. Rows refer to people only by an opaque id, and only a sighting's retention ever changes one."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.catalog import Rows
from gaitdef.gallery.storage.database import Database
from gaitdef.gallery.storage.schema import aliases, generate_id, subjects, walks
from gaitdef.service.storage.schema import audit
from gaitdef.service.vocabulary import Relation

SEARCHES = ("identify", "verify")
WITHDRAWN = "withdrawn"  # the outcome of a review row that leaves its candidate unreviewed
_PAGE_SIZE = 1000
_INSERT = audit.insert()
_IS_UNEXPIRED = sa.exists().where(
    walks.c.subject_id == subjects.c.id, sa.or_(walks.c.expires_at.is_(None), walks.c.expires_at > sa.bindparam("now"))
)
_SUBJECT_ID = sa.func.coalesce(aliases.c.subject_id, audit.c.subject_ref)
_SELECT_ROWS = (
    sa.select(audit.c.number.label("cursor"), audit, _SUBJECT_ID.label("subject_id"), *subjects.c["subject", "name"])
    .outerjoin_from(audit, aliases, audit.c.subject_ref == aliases.c.id)
    .outerjoin(subjects, (subjects.c.id == _SUBJECT_ID) & _IS_UNEXPIRED)
)
_LATER = audit.alias("later")
_IS_CURRENT_REVIEW = sa.and_(
    audit.c.action == "review",
    audit.c.outcome != WITHDRAWN,
    audit.c.subject_ref.is_not(None),
    ~sa.exists().where(
        _LATER.c.search_id == audit.c.search_id,
        _LATER.c.subject_ref == audit.c.subject_ref,
        _LATER.c.number > audit.c.number,
        _LATER.c.action == "review",
    ),
)
_SELECT_REVIEWS = _SELECT_ROWS.where(_IS_CURRENT_REVIEW).add_columns(
    sa.select(sa.func.min(walks.c.id))
    .where(walks.c.search_id == audit.c.search_id, walks.c.subject_id == _SUBJECT_ID)
    .label("added_walk_id")
)


@dataclass(frozen=True)
class Event:
    action: str
    key: str
    outcome: str = "ok"
    gallery: str | None = None
    model: str | None = None
    input_digest: str | None = None
    source: str | None = None
    subject_ref: str | None = None
    walk_id: str | None = None
    search_id: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    sighted_at: float | None = None
    id: str = field(default_factory=generate_id)


def record_events(db: sa.Connection, events: Sequence[Event]) -> None:
    if events:
        now = time.time()
        db.execute(_INSERT, [{**vars(event), "at": now} for event in events])


def has_video_searches(db: sa.Connection, gallery: str) -> bool:
    """Whether any of the gallery's latest searches was of ordinary video."""
    searches = sa.select(audit.c.details).where(audit.c.gallery == gallery, audit.c.action.in_(SEARCHES))
    return any(
        "passes" in details for details in db.scalars(searches.order_by(audit.c.number.desc()).limit(_PAGE_SIZE))
    )


@dataclass(frozen=True, kw_only=True)
class Filter:
    galleries: Collection[str] | None = None
    equal: Mapping[str, str] = field(default_factory=dict)  # by column
    people: Collection[str] = ()  # opaque ids, of which a row must name one, even if only as a candidate
    relation: Relation | None = None  # of `people` to the row
    since: float | None = None
    until: float | None = None


def list_rows(db: sa.Connection, selection: Filter, before: int | None, limit: int) -> list[dict[str, Any]]:
    """Returns rows numbered below `before`, newest first. `subject` and `name` are null once erased or expired."""
    query = _SELECT_ROWS.where(*(audit.c[column] == value for column, value in selection.equal.items()))
    relation: sa.ColumnElement[Any] = sa.null()
    if selection.galleries is not None:
        query = query.where(audit.c.gallery.in_(selection.galleries))
    if selection.people:  # opaque ids are long and random, so a substring match in the JSON text is exact
        is_subject = audit.c.subject_ref.in_(selection.people)
        is_candidate = (sa.cast(audit.c.details, sa.Text).contains(opaque_id) for opaque_id in selection.people)
        relation = sa.case((is_subject, "subject"), else_="candidate")
        query = query.where(sa.or_(is_subject, *is_candidate))
        if selection.relation:
            query = query.where(relation == selection.relation)
    if selection.since is not None:
        query = query.where(audit.c.at >= selection.since)
    if selection.until is not None:
        query = query.where(audit.c.at <= selection.until)
    if before is not None:
        query = query.where(audit.c.number < before)
    query = query.add_columns(relation.label("relation")).order_by(audit.c.number.desc()).limit(limit)
    return attach_reviews(db, db.execute(query, {"now": time.time()}).mappings().all())


def find_row(db: sa.Connection, row_id: str) -> dict[str, Any] | None:
    return next(iter(list_rows(db, Filter(equal={"id": row_id}), None, 1)), None)


def iterate_pages(database: Database, selection: Filter) -> Iterator[list[dict[str, Any]]]:
    """Yields every page of `list_rows`. It holds no connection between pages."""
    before = None
    while True:
        with database.read() as db:
            rows = list_rows(db, selection, before, _PAGE_SIZE)
        if not rows:
            return
        before = rows[-1]["number"]
        yield rows


def attach_reviews(db: sa.Connection, rows: Rows) -> list[dict[str, Any]]:
    """Returns audit rows or sightings with their searches' `reviews` and `verdict`. Other actions' rows get none."""
    items: list[dict[str, Any]] = [{**row, "reviews": [], "verdict": None} for row in rows]
    searches = [item for item in items if item["search_id"] and item.get("action") in (None, *SEARCHES)]
    reviews = find_current_reviews(db, {search["search_id"] for search in searches})
    for search in searches:
        if by_subject := reviews.get(search["search_id"]):
            subject_id = search["subject_id"]
            if subject_id is None:
                first_ref = search["details"]["candidates"][0]["subject_ref"]
                subject_id = catalog.resolve_aliases(db, [first_ref])[first_ref]
            search["reviews"] = list(by_subject.values())
            if subject_id in by_subject:
                search["verdict"] = by_subject[subject_id]["verdict"]
            elif any(review["verdict"] == "confirmed" for review in by_subject.values()):
                search["verdict"] = "rejected"
    return items


def select_verdict(search_id: sa.ColumnElement[str], subject_id: sa.ColumnElement[str]) -> sa.ScalarSelect[Any]:
    """Returns the `verdict` of `attach_reviews` as a correlated subquery, for filtering."""
    verdict = sa.case((subject_id == _SUBJECT_ID, audit.c.outcome), (audit.c.outcome == "confirmed", "rejected"))
    return (
        sa.select(sa.func.min(verdict))  # "confirmed" sorts before "rejected"
        .outerjoin_from(audit, aliases, audit.c.subject_ref == aliases.c.id)
        .where(audit.c.search_id == search_id, _IS_CURRENT_REVIEW)
        .scalar_subquery()
    )


def find_current_reviews(db: sa.Connection, search_ids: Collection[str]) -> dict[str, dict[str, dict[str, Any]]]:
    """Returns each search's current reviews, by the reviewed person's current opaque id.

    If two reviewed candidates have been merged, a confirmation of either is the person's review, and its
    `subject_refs` holds both.
    """
    query = _SELECT_REVIEWS.where(audit.c.search_id.in_(search_ids)).order_by(audit.c.number)
    reviews: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for row in db.execute(query, {"now": time.time()}).mappings() if search_ids else ():
        review = reviews[row["search_id"]].setdefault(row["subject_id"], {"verdict": None, "subject_refs": set()})
        review["subject_refs"].add(row["subject_ref"])
        if review["verdict"] != "confirmed":
            review.update(row, verdict=row["outcome"], walk_id=row["added_walk_id"])
    return reviews


def find_unexpired_people(db: sa.Connection, subject_ids: Collection[str]) -> dict[str, dict[str, Any]]:
    """Returns the `subject` and `name` of each of `subject_ids` who still has an unexpired walk."""
    query = sa.select(*subjects.c["id", "subject", "name"]).where(subjects.c.id.in_(list(subject_ids)), _IS_UNEXPIRED)
    return {row.id: {"subject": row.subject, "name": row.name} for row in db.execute(query, {"now": time.time()})}

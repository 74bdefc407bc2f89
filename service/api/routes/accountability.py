"""Keys and the audit log."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import sqlalchemy as sa
from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from gaitdef.gallery.errors import NotFound
from gaitdef.gallery.storage import catalog
from gaitdef.service.api.access import Admin, Caller, Owner
from gaitdef.service.api.problems import Problem
from gaitdef.service.schemas.accountability import AuditFilter, AuditItem, AuditQuery
from gaitdef.service.schemas.requests import Id, NamePage, NewKey
from gaitdef.service.schemas.responses import CreatedKey, KeyItem, Page
from gaitdef.service.storage import audit, keys
from gaitdef.service.vocabulary import DEFAULT_GALLERY, format_csv_row

router = APIRouter(tags=["accountability"])
_COLUMNS = (
    *("at", "action", "outcome", "subject", "name", "gallery", "key", "source", "search_id", "reviews"),
    *("subject_ref", "walk_id", "model", "input_digest", "details", "verdict", "relation"),
)


@router.get("/keys")
def list_keys(caller: Owner, page: Annotated[NamePage, Query()]) -> Page[KeyItem]:
    with caller.service.database.read() as db:
        return Page[KeyItem].of(keys.list_keys(db, page.cursor or "", page.limit + 1), page.limit)


@router.post("/keys", status_code=201)
def create_key(caller: Owner, new: NewKey) -> CreatedKey:
    with caller.service.database.write() as db:
        return CreatedKey(**new.model_dump(), key=keys.create_key(db, keys.Key(**new.model_dump()), caller.key.name))


@router.delete("/keys/{name}", status_code=204)
def revoke_key(caller: Owner, name: Id) -> None:
    """Revoke a key. It stops working at once, in every process."""
    with caller.service.database.write(essential=True) as db:
        keys.revoke_key(db, name, caller.key.name)


@router.get("/audit")
def read_audit(caller: Admin, query: Annotated[AuditQuery, Query()]) -> Page[AuditItem]:
    """List audit rows, newest first. A key that is limited to galleries sees only their rows."""
    with caller.service.database.read() as db:
        rows = audit.list_rows(db, _build_filter(caller, db, query), query.cursor, query.limit + 1)
    return Page[AuditItem].of(rows, query.limit)


@router.get("/audit.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def export_audit(caller: Admin, query: Annotated[AuditFilter, Query()]) -> Response:
    """The same rows, streamed as one file for a spreadsheet."""
    with caller.service.database.read() as db:
        selection = _build_filter(caller, db, query)

    def stream_lines() -> Iterator[str]:
        yield "\N{BYTE ORDER MARK}" + format_csv_row(_COLUMNS)  # without the mark, Excel misreads UTF-8
        for rows in audit.iterate_pages(caller.service.database, selection):
            yield "".join(format_csv_row(_format_cells(AuditItem(**row))) for row in rows)

    return StreamingResponse(stream_lines(), media_type="text/csv")


def _build_filter(caller: Caller, db: sa.Connection, query: AuditFilter) -> audit.Filter:
    column_values = query.model_dump(include={"gallery", "action", "key", "source", "search_id"}, exclude_none=True)
    opaque_ids: list[str] = []
    if query.subject:
        caller.require(gallery := column_values.setdefault("gallery", DEFAULT_GALLERY))
        with suppress(NotFound):
            opaque_ids = catalog.list_opaque_ids(
                db, catalog.get_subject_id(db, catalog.get_state(db, gallery).id, query.subject)
            )
        if not opaque_ids:
            raise catalog.create_subject_not_found()
    elif query.relation:
        raise Problem(422, "invalid_request", "relation: it needs `subject`.")
    since, until = (time.timestamp() if time else None for time in (query.since, query.until))
    return audit.Filter(
        galleries=caller.key.galleries,
        equal=column_values,
        people=opaque_ids,
        relation=query.relation,
        since=since,
        until=until,
    )


def _format_cells(item: AuditItem) -> list[object]:
    verdicts = "; ".join(f"{review.verdict} {review.subject or '(erased)'}" for review in item.reviews)
    cells = item.model_dump(mode="json") | {"reviews": verdicts, "details": json.dumps(item.details)}
    return [cells[column] for column in _COLUMNS]

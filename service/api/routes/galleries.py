"""Galleries."""

from collections.abc import Collection
from typing import Annotated

import sqlalchemy as sa
from fastapi import APIRouter, Query

from gaitdef.gallery.storage import catalog, history, store, vectors
from gaitdef.service.api.access import Admin, Caller, Enroller
from gaitdef.service.pipeline import monitoring
from gaitdef.service.schemas.requests import ErasedQuery, GallerySettings, Id, NamePage, NumberPage
from gaitdef.service.schemas.responses import ErasedWalks, FlaggedWalk, GalleryItem, Page, SourceItem
from gaitdef.service.storage import audit

router = APIRouter(prefix="/galleries", tags=["galleries"])


@router.get("")
def list_galleries(caller: Enroller, page: Annotated[NamePage, Query()]) -> Page[GalleryItem]:
    """List the galleries that the key may use, in order of name."""
    with caller.service.database.read() as db:
        return _fetch_gallery_page(caller, db, caller.key.galleries, page.cursor or "", page.limit)


@router.get("/{gallery}")
def read_gallery(caller: Enroller, gallery: Id) -> GalleryItem:
    with caller.service.database.read() as db:
        items = _fetch_gallery_page(caller, db, [gallery], "", 1).items
    if not items:
        raise catalog.create_gallery_not_found()
    return items[0]


@router.put("/{gallery}")
def set_gallery(caller: Admin, gallery: Id, settings: GallerySettings) -> GalleryItem:
    """Change the settings that are given, creating the gallery if need be."""
    changes, service = settings.model_dump(exclude_unset=True), caller.service
    # A lower `review_days` erases probes, which must work on a full disk.
    with service.galleries.begin_erasure() if "review_days" in changes else service.database.write() as db:
        store.set_gallery(db, gallery, **changes)
        audit.record_events(db, [caller.event("set_gallery", gallery=gallery, details=changes)])
    return read_gallery(caller, gallery)


@router.delete("/{gallery}", status_code=204)
def erase_gallery(caller: Admin, gallery: Id) -> None:
    """Erase a gallery and everyone in it."""
    with caller.service.galleries.begin_erasure() as db:
        store.erase_gallery(db, gallery)
        audit.record_events(db, [caller.event("erase_gallery", gallery=gallery)])


@router.get("/{gallery}/scan")
def scan_gallery(caller: Admin, gallery: Id, page: Annotated[NumberPage, Query()]) -> Page[FlaggedWalk]:
    """Screen `limit` walks as enrolment does, and list the flagged ones. An empty page may still have a `next`."""
    flagged_page = monitoring.scan_gallery(caller.service, gallery, page.cursor or 0, page.limit)
    with caller.service.database.write() as db:
        model, details = caller.service.embedder.fingerprint, {"flagged": len(flagged_page.items)}
        audit.record_events(db, [caller.event("scan", gallery=gallery, model=model, details=details)])
    return flagged_page


@router.get("/{gallery}/sources")
def list_sources(caller: Admin, gallery: Id, page: Annotated[NamePage, Query()]) -> Page[SourceItem]:
    """How each camera or segmenter's latest searches compare with the calibration, in order of name."""
    return Page[SourceItem].of(
        monitoring.list_sources(caller.service, gallery, page.cursor or "", page.limit + 1), page.limit
    )


@router.get("/{gallery}/erased")
def find_erased(caller: Enroller, gallery: Id, query: Annotated[ErasedQuery, Query()]) -> ErasedWalks:
    """Which of these walks were erased or expired, and whose the others are now, for tools that sync enrolments."""
    with caller.service.database.read() as db:
        subjects, erased = history.trace_walks(db, caller.service.galleries.state(db, gallery), query.walk_id)
    return ErasedWalks(erased=erased, subjects=subjects)


def _fetch_gallery_page(
    caller: Caller, db: sa.Connection, names: Collection[str] | None, after: str, limit: int
) -> Page[GalleryItem]:
    fingerprint, get_embedded_version = (
        caller.service.embedder.fingerprint,
        caller.service.galleries.replicas.get_embedded_version,
    )
    rows = [
        {**row, "walks_to_reembed": vectors.count_missing(db, row["id"], fingerprint, get_embedded_version(row["id"]))}
        for row in catalog.list_galleries(db, names, after, limit + 1)
    ]
    return Page[GalleryItem].of(rows, limit)

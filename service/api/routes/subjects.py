"""A gallery's subjects."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from gaitdef.gallery.storage import catalog, store
from gaitdef.service.api.access import Admin, Enroller
from gaitdef.service.schemas.requests import (
    Id,
    Merge,
    NameSearch,
    NewId,
    NumberPage,
    SubjectChange,
)
from gaitdef.service.schemas.responses import FoundSubjects, Page, SubjectItem
from gaitdef.service.storage import audit
from gaitdef.service.storage.people import search_people, stream_archive

router = APIRouter(prefix="/galleries", tags=["subjects"])


@router.get("/{gallery}/subjects")
def list_subjects(caller: Enroller, gallery: Id, page: Annotated[NumberPage, Query()]) -> Page[SubjectItem]:
    """List a gallery's subjects, in order of enrolment."""
    with caller.service.database.read() as db:
        rows = catalog.list_subjects(
            db, caller.service.galleries.state(db, gallery).id, page.cursor or 0, page.limit + 1
        )
    return Page[SubjectItem].of(rows, page.limit)


@router.get("/{gallery}/subjects/{subject}")
def read_subject(caller: Enroller, gallery: Id, subject: Id) -> SubjectItem:
    with caller.service.database.read() as db:
        return SubjectItem(**catalog.describe_subject(db, caller.service.galleries.state(db, gallery).id, subject))


@router.patch("/{gallery}/subjects/{subject}")
def rename_subject(caller: Enroller, gallery: Id, subject: Id, change: SubjectChange) -> SubjectItem:
    """Set or clear the display name."""
    with caller.service.galleries.begin_erasure() as db:
        subject_id = store.rename_subject(db, gallery, subject, change.name)
        audit.record_events(db, [caller.event("rename_subject", gallery=gallery, subject_ref=subject_id)])
        return SubjectItem(**catalog.describe_subject(db, catalog.get_state(db, gallery).id, subject))


@router.delete("/{gallery}/subjects/{subject}", status_code=204)
def erase_subject(caller: Admin, gallery: Id, subject: Id) -> None:
    """Erase a person's id, name, masks and embeddings, from the index and from the disk."""
    with caller.service.galleries.begin_erasure() as db:
        walks = store.erase_subject(db, gallery, subject)
        event = caller.event(
            "erase_subject", gallery=gallery, subject_ref=walks[0].subject_id, details={"walks": len(walks)}
        )
        audit.record_events(db, [event])


@router.post("/{gallery}/find")
def find_subjects(caller: Enroller, gallery: Id, search: NameSearch) -> FoundSubjects:
    """Search by name or id. The words travel in the body, so that no name appears in a URL."""
    with caller.service.database.read() as db:
        return search_people(db, caller.service.galleries.state(db, gallery).id, search)


@router.post("/{gallery}/subjects/{subject}/id")
def change_id(caller: Admin, gallery: Id, subject: Id, new: NewId) -> SubjectItem:
    """Give a person another id. Their walks, sightings and audit rows follow."""
    with caller.service.galleries.begin_erasure() as db:
        subject_id = store.change_id(db, gallery, subject, new.subject)
        audit.record_events(db, [caller.event("change_id", gallery=gallery, subject_ref=subject_id)])
        return SubjectItem(**catalog.describe_subject(db, catalog.get_state(db, gallery).id, new.subject))


@router.post("/{gallery}/subjects/{subject}/merge")
def merge_subjects(caller: Admin, gallery: Id, subject: Id, merge: Merge) -> SubjectItem:
    """Move all that is held on this subject to another, for one person who was enrolled twice."""
    with caller.service.galleries.begin_erasure() as db:
        subject_id = store.merge_subjects(db, gallery, subject, merge.into)
        audit.record_events(db, [caller.event("merge_subjects", gallery=gallery, subject_ref=subject_id)])
        return SubjectItem(**catalog.describe_subject(db, catalog.get_state(db, gallery).id, merge.into))


@router.get(
    "/{gallery}/subjects/{subject}/export",
    response_class=Response,
    responses={200: {"content": {"application/zip": {}}}},
)
def export_subject(caller: Admin, gallery: Id, subject: Id) -> Response:
    """All that is held on a person, as a ZIP: their details, walks, embeddings, sightings and audit rows."""
    with caller.service.database.read() as db:
        gallery_id = caller.service.galleries.state(db, gallery).id
        subject_id = catalog.get_subject_id(db, gallery_id, subject)
    with caller.service.database.write() as db:
        audit.record_events(db, [caller.event("export_subject", gallery=gallery, subject_ref=subject_id)])
    chunks = stream_archive(caller.service.database, gallery, subject)
    return StreamingResponse(chunks, media_type="application/zip")

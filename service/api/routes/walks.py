"""Enrolling, listing, erasing and drawing walks."""

import io
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Response

from gaitdef.gallery.storage import catalog, store
from gaitdef.model.silhouette.walk import Walk
from gaitdef.service.api import submissions
from gaitdef.service.api.access import Admin, Caller, Enroller, Searcher
from gaitdef.service.pipeline import drawing, enrolment, inspection
from gaitdef.service.schemas.requests import EnrolFields, EnrolRequest, Id, InspectQuery, NumberPage, WalkOptions
from gaitdef.service.schemas.responses import EnrolReply, InspectReply, Page, Picture, WalkItem
from gaitdef.service.storage import audit

router = APIRouter(prefix="/galleries/{gallery}/subjects/{subject}/walks", tags=["walks"])

pictures_router = APIRouter(tags=["pictures"])


@router.post(
    "",
    status_code=201,
    response_model=EnrolReply,
    responses={200: {"model": EnrolReply, "description": "The subject had this walk already."}},
    openapi_extra=submissions.describe_request_body(EnrolFields),
)
async def enrol(caller: Enroller, gallery: Id, subject: Id, query: Annotated[EnrolRequest, Query()]) -> Response:
    """Add a walk, or each good pass of a video, creating the gallery and the subject as needed. Safe to retry."""
    async with submissions.receive_submission(caller, query, EnrolFields) as submission:
        reply = await enrolment.enrol_submission(caller.service, submission, gallery, subject)
        return submissions.build_timed_reply(reply, submission, 200 if reply.duplicate else 201)


@router.get("")
def list_walks(caller: Enroller, gallery: Id, subject: Id, page: Annotated[NumberPage, Query()]) -> Page[WalkItem]:
    """List a subject's walks, in order of enrolment."""
    with caller.service.database.read() as db:
        subject_id = catalog.get_subject_id(db, caller.service.galleries.state(db, gallery).id, subject)
        return Page[WalkItem].of(catalog.list_walks(db, subject_id, page.cursor or 0, page.limit + 1), page.limit)


@router.get("/{walk_id}/masks", response_class=Response, responses={200: {"content": {"application/octet-stream": {}}}})
def read_masks(caller: Admin, gallery: Id, subject: Id, walk_id: Id) -> Response:
    """The stored aligned masks, as a .npy array of (frames, 64, 44) bytes."""
    file = io.BytesIO()
    np.save(file, load_stored_walk(caller, gallery, subject, walk_id).masks)
    return Response(file.getvalue(), media_type="application/octet-stream")


def load_stored_walk(caller: Caller, gallery: str, subject: str, walk_id: str) -> Walk:
    with caller.service.database.read() as db:
        gallery_id = caller.service.galleries.state(db, gallery).id
    with caller.service.database.write() as db:
        subject_id = catalog.get_subject_id(db, gallery_id, subject)
        encoded_masks = catalog.get_masks(db, walk_id, subject_id)
        audit.record_events(db, [caller.event("read_masks", gallery=gallery, subject_ref=subject_id, walk_id=walk_id)])
    return Walk.from_bytes(encoded_masks)


@router.delete("/{walk_id}", status_code=204)
def erase_walk(caller: Admin, gallery: Id, subject: Id, walk_id: Id) -> None:
    """Erase one walk. Erasing a subject's last walk erases the subject too."""
    with caller.service.galleries.begin_erasure() as db:
        [walk] = store.erase_subject(db, gallery, subject, walk_id)
        audit.record_events(
            db, [caller.event("erase_walk", gallery=gallery, subject_ref=walk.subject_id, walk_id=walk_id)]
        )


@pictures_router.post("/inspect", openapi_extra=submissions.describe_request_body(WalkOptions))
async def inspect(caller: Searcher, query: Annotated[InspectQuery, Query()]) -> InspectReply:
    """Show each pass of an upload as the model sees it, even if refused. No gallery is searched, and no walk kept."""
    async with submissions.receive_submission(caller, query, WalkOptions) as submission:
        return await inspection.inspect_submission(caller.service, submission, query.purpose)


@pictures_router.get("/galleries/{gallery}/subjects/{subject}/walks/{walk_id}/picture")
def draw_walk(caller: Admin, gallery: Id, subject: Id, walk_id: Id) -> Picture:
    """Draw a stored walk. The picture shows its masks, so this needs an admin key and is audited as `read_masks`."""
    walk = load_stored_walk(caller, gallery, subject, walk_id)
    return drawing.draw_picture(caller.service, walk.masks, walk.frames / walk.fps, {})

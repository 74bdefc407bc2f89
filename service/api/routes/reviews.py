"""Reviews of searches, and the inbox of probes that await one."""

from typing import Annotated

from fastapi import APIRouter, Query

from gaitdef.gallery.errors import NotFound
from gaitdef.model.silhouette.walk import Walk
from gaitdef.service.api import submissions
from gaitdef.service.api.access import Admin, Enroller, Searcher
from gaitdef.service.api.problems import Problem
from gaitdef.service.pipeline import drawing, reviewing
from gaitdef.service.schemas.accountability import (
    AddedWalk,
    PendingQuery,
    PendingReviews,
    ProbePicture,
    Review,
    ReviewReply,
    SearchItem,
)
from gaitdef.service.schemas.requests import Id, WalkOptions
from gaitdef.service.storage import audit, probes, reviews
from gaitdef.service.vocabulary import DEFAULT_GALLERY

router = APIRouter(tags=["reviews"])


@router.get("/reviews/pending")
def list_pending_reviews(caller: Enroller, query: Annotated[PendingQuery, Query()]) -> PendingReviews:
    """List the matches and near misses that are kept and await a verdict, newest first."""
    caller.require(query.gallery)
    with caller.service.database.read() as db:
        try:
            rows, total = probes.list_pending(db, caller.service.galleries.state(db, query.gallery).id, query)
        except NotFound:
            if query.gallery != DEFAULT_GALLERY:
                raise
            rows, total = [], 0
    return PendingReviews.of(rows, query.limit, total=total)


@router.get("/searches/{search_id}")
def read_search(caller: Searcher, search_id: Id) -> SearchItem:
    """A search's candidates as they are now, with its reviews and verdict."""
    with caller.service.database.read() as db:
        candidates = reviews.list_candidates(db, reviews.find_search(db, search_id, caller.key))
        row = audit.find_row(db, search_id) or {"verdict": None, "reviews": []}
    return SearchItem.model_validate(row | {"search_id": search_id, "candidates": candidates})


@router.get("/searches/{search_id}/picture")
def draw_probe(caller: Admin, search_id: Id) -> ProbePicture:
    """Draw a search's kept walk, with its still. It is audited as `read_masks`."""
    with caller.service.database.read() as db:
        search = reviews.find_search(db, search_id, caller.key)
        caller.service.galleries.state(db, search["gallery"])  # erases the probe if its person has expired
    with caller.service.database.write() as db:
        if (content := probes.find_content(db, search_id)) is None:
            raise NotFound("probe", "It was never kept, or it has expired, or was rejected or replaced.")
        inherited = {column: search[column] for column in ("gallery", "subject_ref", "sighted_at")}
        audit.record_events(db, [caller.event("read_masks", search_id=search_id, **inherited)])
    walk = Walk.from_bytes(content.masks)
    return ProbePicture(
        picture=drawing.draw_picture(caller.service, walk.masks, walk.frames / walk.fps, {}),
        still=drawing.build_data_url(content.still, "jpeg") if content.still else None,
    )


@router.post("/searches/{search_id}/reviews", status_code=201)
def review_search(caller: Searcher, search_id: Id, review: Review) -> ReviewReply:
    """Record that a person confirmed or rejected one of a search's candidates. Repeating a verdict adds nothing."""
    if review.enrol and not caller.key.has_role("enrol"):
        raise Problem(403, "role_forbidden", "`enrol` needs a key with the enrol role. Ask an admin for one.")
    review_id, added_walk = reviewing.review_search(caller.service, search_id, review, caller.key)
    with caller.service.database.read() as db:
        row = audit.find_row(db, review_id) or {}
    return ReviewReply.model_validate(row | {"walk_id": added_walk and added_walk.walk_id, "enrolment": added_walk})


@router.delete("/searches/{search_id}/reviews/{review_id}", status_code=204)
def withdraw_review(caller: Searcher, search_id: Id, review_id: Id) -> None:
    """Withdraw a review, and erase the walk that it enrolled. The audit log keeps every step."""
    reviewing.withdraw_review(caller.service, search_id, review_id, caller.key)


@router.post(
    "/searches/{search_id}/walk", status_code=201, openapi_extra=submissions.describe_request_body(WalkOptions)
)
async def enrol_confirmed(caller: Enroller, search_id: Id, query: Annotated[WalkOptions, Query()]) -> AddedWalk:
    """Enrol a confirmed search's walk as a review's `enrol` does, by sending its upload again. Safe to retry."""
    async with submissions.receive_submission(caller, query, WalkOptions) as submission:
        return await reviewing.enrol_confirmed_upload(caller.service, submission, search_id)

"""Identify, verify, tracks, embed and compare."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from gaitdef.service.api.access import Admin, Searcher
from gaitdef.service.api.submissions import (
    SIDES,
    build_timed_reply,
    describe_request_body,
    receive_submission,
    receive_submission_pair,
)
from gaitdef.service.pipeline import identify as pipeline
from gaitdef.service.pipeline import inspection
from gaitdef.service.pipeline.inspection import compare_submissions
from gaitdef.service.schemas.requests import CompareQuery, IdentifyQuery, TracksQuery, VerifyQuery, WalkOptions
from gaitdef.service.schemas.responses import CompareReply, EmbedReply, SearchReply, TracksReply

router = APIRouter(tags=["search"])
_WALK_BODY = describe_request_body(WalkOptions)
_WALK_FIELDS = _WALK_BODY["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
_PAIR_FORM = {
    "type": "object",
    "required": SIDES,
    "properties": {
        side if name == "walk" else f"{side}_{name}": field_schema
        for side in SIDES
        for name, field_schema in _WALK_FIELDS.items()
    },
}
_PAIR_BODY = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _PAIR_FORM}}}}


@router.post("/identify", response_model=SearchReply, openapi_extra=_WALK_BODY)
async def identify(caller: Searcher, query: Annotated[IdentifyQuery, Query()]) -> Response:
    """Who in the gallery is this, if anyone?"""
    caller.require(query.gallery)
    async with receive_submission(caller, query, WalkOptions) as submission:
        return build_timed_reply(await pipeline.identify_submission(caller.service, submission, query), submission)


@router.post("/verify", response_model=SearchReply, openapi_extra=_WALK_BODY)
async def verify(caller: Searcher, query: Annotated[VerifyQuery, Query()]) -> Response:
    """Is this the claimed person? No one else in the gallery is revealed."""
    caller.require(query.gallery)
    async with receive_submission(caller, query, WalkOptions) as submission:
        return build_timed_reply(await pipeline.identify_submission(caller.service, submission, query), submission)


@router.post("/embed", response_model=EmbedReply, openapi_extra=_WALK_BODY)
async def embed(caller: Admin, query: Annotated[WalkOptions, Query()]) -> Response:
    """The walk's embedding. It is a biometric template, so this needs an admin key."""
    async with receive_submission(caller, query, WalkOptions) as submission:
        return build_timed_reply(await inspection.embed_submission(caller.service, submission), submission)


@router.post("/tracks", response_model=TracksReply, openapi_extra=_WALK_BODY)
async def tracks(caller: Searcher, query: Annotated[TracksQuery, Query()]) -> Response:
    """Who is each person in this video, and when and where are they seen? Each track is a search of its own."""
    caller.require(query.gallery)
    async with receive_submission(caller, query, WalkOptions) as submission:
        return build_timed_reply(await pipeline.identify_tracks(caller.service, submission, query), submission)


@router.post("/compare", response_model=CompareReply, openapi_extra=_PAIR_BODY)
async def compare(caller: Searcher, query: Annotated[CompareQuery, Query()]) -> Response:
    """Do these two clips show the same person? No gallery is used, and neither walk is kept."""
    async with receive_submission_pair(caller, query) as pair:
        return build_timed_reply(await compare_submissions(caller.service, pair, query), pair["a"])

"""Sightings, as a list and as a stream of events."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi.responses import StreamingResponse
from sse_starlette import EventSourceResponse, ServerSentEvent

from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage import catalog
from gaitdef.service.api.access import Caller, Enroller, Searcher
from gaitdef.service.api.problems import Problem
from gaitdef.service.schemas.requests import Id
from gaitdef.service.schemas.responses import Page
from gaitdef.service.schemas.streams import (
    EventsQuery,
    FeedEvent,
    LastSeen,
    SightingItem,
    SightingsFilter,
    SightingsQuery,
)
from gaitdef.service.storage import jobs, keys, sightings
from gaitdef.service.storage.events import POLL_SECONDS, get_latest_event_number, list_events_after
from gaitdef.service.vocabulary import DEFAULT_GALLERY, format_csv_row

router = APIRouter(tags=["watching"])
_MAX_STREAMS = 32  # for each key, in each process
_EVENT_BATCH_SIZE = 200
_COLUMNS = (
    *("at", "subject", "name", "source", "direction", "verdict", "gallery", "camera", "job", "filename"),
    *("start", "end", "false_match_probability", "false_match_target", "extrapolated", "search_id", "subject_ref"),
)


@router.get("/sightings")
def list_sightings(caller: Searcher, query: Annotated[SightingsQuery, Query()]) -> Page[SightingItem]:
    """When were enrolled people seen? Newest first. A key with the identify role must name one of its own jobs."""
    gallery_names = _authorise_filter(caller, query)
    with caller.service.database.read() as db:
        return Page[SightingItem].of(sightings.list_sightings(db, gallery_names, query), query.limit)


@router.get("/sightings.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def export_sightings(caller: Searcher, query: Annotated[SightingsFilter, Query()]) -> Response:
    """The same rows, streamed as one file for a spreadsheet."""
    condition = sightings.build_condition(_authorise_filter(caller, query), query)

    def stream_lines() -> Iterator[str]:
        yield "\N{BYTE ORDER MARK}" + format_csv_row(_COLUMNS)  # without the mark, Excel misreads UTF-8
        for rows in sightings.iterate_pages(caller.service.database, condition):
            items = (SightingItem(**row).model_dump(mode="json") for row in rows)
            yield "".join(format_csv_row(item[column] for column in _COLUMNS) for item in items)

    return StreamingResponse(stream_lines(), media_type="text/csv")


def _authorise_filter(caller: Caller, query: SightingsFilter) -> list[str] | None:
    """Returns the names of the galleries to list, or None for all."""
    if query.job:
        with caller.service.database.read() as db:
            jobs.get_job(db, query.job, caller.key)
    elif not caller.key.has_role("enrol"):
        raise Problem(403, "role_forbidden", "Give `job`. Other sightings need a key with the enrol role.")
    return _select_galleries(caller, query.gallery or (None if query.job or query.camera else DEFAULT_GALLERY))


@router.get("/galleries/{gallery}/subjects/{subject}/last-seen")
def read_last_seen(caller: Enroller, gallery: Id, subject: Id) -> LastSeen:
    """Where and when was this person last seen, and which way were they going?"""
    with caller.service.database.read() as db:
        subject_id = catalog.get_subject_id(db, caller.service.galleries.state(db, gallery).id, subject)
        return LastSeen(**sightings.find_latest(db, subject_id=subject_id) or {})


async def _reserve_stream(caller: Enroller) -> AsyncIterator[None]:
    """Count the request against its key's limit until the response ends. On the event loop, this is atomic."""
    stream_counts: Counter[str] = caller.request.state.streams
    if stream_counts[caller.key.name] >= _MAX_STREAMS:
        raise Problem(429, "overloaded", f"This key has {_MAX_STREAMS} event streams open. Close one.")
    stream_counts[caller.key.name] += 1
    try:
        yield
    finally:
        stream_counts[caller.key.name] -= 1


@router.get(
    "/events",
    dependencies=[Depends(_reserve_stream)],
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def stream_events(
    caller: Enroller,
    query: Annotated[EventsQuery, Query()],
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**53, description="Resume after this event.")] = None,
) -> Response:
    """Server-sent events, as they happen: `sighting`, `review`, `sighting_update`, `erasure`, `job` and `camera`."""
    gallery_names = _select_galleries(caller, query.gallery)
    if last_event_id is None:
        with caller.service.database.read() as db:
            last_event_id = get_latest_event_number(db, gallery_names)
    events = _generate_events(caller, gallery_names, last_event_id)
    return EventSourceResponse(events, send_timeout=caller.service.settings.stall_timeout)


def _select_galleries(caller: Caller, gallery: str | None) -> list[str] | None:
    if gallery is None:
        return caller.key.galleries
    caller.require(gallery)
    return [gallery]


async def _generate_events(
    caller: Caller, gallery_names: list[str] | None, position: int
) -> AsyncIterator[ServerSentEvent]:
    """Yield the events after `position`, until the key is revoked or the database fails."""

    def read_batch() -> tuple[list[FeedEvent], int] | None:
        with caller.service.database.read() as db:
            if keys.is_revoked(db, caller.key.name):
                return None
            return list_events_after(db, position, gallery_names, _EVENT_BATCH_SIZE)

    yield ServerSentEvent(id=str(position))  # so that a client which has had no event yet can resume too
    with suppress(GalleryError):
        while batch := await asyncio.to_thread(read_batch):
            events, position = batch
            for event in events:
                yield ServerSentEvent(event.data.model_dump_json(), event=event.type, id=event.id)
            await asyncio.sleep(0 if events else POLL_SECONDS)

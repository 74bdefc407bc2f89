"""From an HTTP request to a submission for the pipeline. The body is held in memory, so no probe touches the disk."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gaitdef.model.errors import WalkError
from gaitdef.service.api.access import Caller
from gaitdef.service.api.admission import Admission, QueueSlot
from gaitdef.service.api.multipart import FileHeader, FormReader, create_missing_walk_problem, is_multipart
from gaitdef.service.api.problems import Problem, convert_to_problem
from gaitdef.service.pipeline.scheduling import Stopwatch
from gaitdef.service.pipeline.stages import Submission
from gaitdef.service.schemas.requests import CompareQuery, WalkOptions
from gaitdef.service.schemas.responses import DrawnPass
from gaitdef.uploads import MAX_BYTES, MAX_ENTRIES

SIDES = ("a", "b")
_MULTIPART_OVERHEAD_BYTES = 512 * MAX_ENTRIES  # for the parts' headers


class Upload(NamedTuple):
    parts: dict[str, list[tuple[str, bytes]]]  # for each field, its files' names and contents
    fields: dict[str, str]


@asynccontextmanager
async def receive_submission(
    caller: Caller, query: WalkOptions, options_type: type[WalkOptions]
) -> AsyncIterator[Submission]:
    """Receive one walk. The query's fields that `options_type` defines become its options."""
    async with _admit_request(caller, query, ("walk",)) as (upload, submission):
        options = query.model_dump(include=set(options_type.model_fields), exclude_none=True) | upload.fields
        try:
            yield replace(submission, parts=upload.parts["walk"], options=options)
        except WalkError as error:
            if submission.pictures:
                raise convert_to_problem(error).with_pictures(submission.pictures) from None
            raise


@asynccontextmanager
async def receive_submission_pair(caller: Caller, query: CompareQuery) -> AsyncIterator[dict[str, Submission]]:
    """Receive the walks `a` and `b`. A field such as `a_fps` is an option of one of them."""
    async with _admit_request(caller, query, SIDES) as (upload, submission):
        options: dict[str, dict[str, str]] = {side: {} for side in SIDES}
        for field, value in upload.fields.items():
            side, _, name = field.partition("_")
            if side not in options:
                raise Problem(422, "invalid_request", "Start each option with a_ or b_, as in a_fps.")
            options[side][name] = value
        yield {
            side: replace(submission, parts=upload.parts[side], options=options[side], pictures=None) for side in SIDES
        }


@asynccontextmanager
async def _admit_request(
    caller: Caller, query: BaseModel, file_fields: Sequence[str]
) -> AsyncIterator[tuple[Upload, Submission]]:
    """Acquire a slot in the queue and receive the files in the fields `file_fields`. The submission has no parts yet.

    Until the pipeline calls `stop_cancelling`, the block is cancelled if the client disconnects or another key needs
    the slot.
    """
    admission: Admission = caller.request.state.admission
    stopwatch, requested = Stopwatch(), query.model_dump(include={"pictures", "report"}, exclude_defaults=True)
    with admission.acquire_slot(caller.key.name) as slot:
        async with slot.interruptible():
            upload = await _receive_upload(caller.request, partial(admission.spend, slot), file_fields)
            stopwatch.record_stage("receive")
            disconnect_task = asyncio.create_task(_interrupt_on_disconnect(caller.request, slot))
            pictures: list[DrawnPass] | None = [] if "pictures" in requested else None
            try:
                yield (
                    upload,
                    Submission(caller.key, [], {}, stopwatch, slot.stop_interrupting, pictures, "report" in requested),
                )
            finally:
                disconnect_task.cancel()


def build_timed_reply(body: BaseModel, submission: Submission, status: int = 200) -> Response:
    timing = ", ".join(f"{stage};dur={seconds * 1000:.2f}" for stage, seconds in submission.stopwatch.stages.items())
    return Response(body.model_dump_json(), status, {"Server-Timing": timing}, "application/json")


async def _interrupt_on_disconnect(request: Request, slot: QueueSlot) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    slot.interrupt(ClientDisconnect())


async def _receive_upload(request: Request, on_chunk: Callable[[int], None], file_fields: Sequence[str]) -> Upload:
    """Read the body into memory, calling `on_chunk` with the size of each chunk."""

    async def iter_chunks() -> AsyncIterator[bytes]:
        async for chunk in request.stream():
            on_chunk(len(chunk))
            yield chunk

    reader = FormReader(file_fields, max_files=MAX_ENTRIES)
    upload = Upload({name: [] for name in file_fields}, reader.fields)
    if is_multipart(request):
        request.state.body_limit = len(file_fields) * MAX_BYTES + _MULTIPART_OVERHEAD_BYTES
        files: list[tuple[FileHeader, BytesIO]] = []
        async for event in reader.iter_files(request, iter_chunks()):
            if isinstance(event, FileHeader):
                files.append((event, BytesIO()))
            else:
                files[-1][1].write(event)
        for header, buffer in files:
            upload.parts[header.field_name].append((header.filename, buffer.getvalue()))
    else:
        request.state.body_limit = MAX_BYTES
        if body := b"".join([chunk async for chunk in iter_chunks()]):
            upload.parts[file_fields[0]].append(("", body))
    if not all(upload.parts.values()):
        raise create_missing_walk_problem(file_fields)
    return upload


def describe_request_body(options: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI request body of a route that takes a walk. Such routes read the body, so FastAPI cannot infer it."""
    file = {"type": "string", "format": "binary"}
    fields = {
        name: {"type": "string", "description": field.description} for name, field in options.model_fields.items()
    }
    form = {"type": "object", "required": ["walk"], "properties": {"walk": {"type": "array", "items": file}, **fields}}
    content = {
        "multipart/form-data": {"schema": form},
        "application/octet-stream": {"schema": file},
        "application/json": {"schema": {"type": ["object", "array"], "description": "COCO run-length masks."}},
    }
    description = "A walk: an ordinary video; one archive, array, animation or video of masks; or a mask per part."
    return {"requestBody": {"required": True, "description": description, "content": content}}

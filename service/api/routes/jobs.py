"""Jobs, which search long recordings."""

import asyncio
from contextlib import closing, suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query

from gaitdef.gallery.errors import Conflict
from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.schema import generate_id
from gaitdef.service.api.access import Caller, Searcher
from gaitdef.service.api.multipart import ReceivedRecording, receive_recording
from gaitdef.service.api.problems import Problem
from gaitdef.service.api.submissions import describe_request_body
from gaitdef.service.pipeline.stages import validate_options
from gaitdef.service.schemas.requests import Id
from gaitdef.service.schemas.responses import Page
from gaitdef.service.schemas.streams import IdempotencyKey, JobItem, JobOptions, JobQuery, JobsQuery
from gaitdef.service.storage import audit, jobs
from gaitdef.service.streams.recordings import Recordings

router = APIRouter(prefix="/jobs", tags=["watching"])
_RECORDING_BODY = describe_request_body(JobOptions)
_RECORDING_BODY["requestBody"]["description"] = "One video, of up to 24 hours and 50 GB."
del _RECORDING_BODY["requestBody"]["content"]["application/json"]


@router.post("", status_code=202, openapi_extra=_RECORDING_BODY)
async def create_job(
    caller: Searcher,
    query: Annotated[JobQuery, Query()],
    idempotency_key: Annotated[IdempotencyKey | None, Header(description="A repeat returns the first job.")] = None,
) -> JobItem:
    """When were the gallery's people seen in this recording? It is kept only until the job ends."""
    caller.require(query.gallery)
    await asyncio.to_thread(_check_gallery, caller, query.gallery)  # before hours of uploading
    job_id, recordings = generate_id(), Recordings(caller.service.settings)
    # A key's recordings must leave as much disk space free as they occupy, so that other keys can still upload.
    reserved_bytes = await asyncio.to_thread(_count_queued_bytes, caller, recordings)
    with caller.request.state.admission.acquire_slot(caller.key.name) as slot, recordings.create_file(job_id) as file:
        async with slot.interruptible():
            upload = await receive_recording(
                caller.request, file, lambda size: recordings.check_free_space(size + reserved_bytes)
            )
        options = validate_options(JobOptions, query.model_dump(exclude={"gallery"}) | upload.fields)
        query = query.model_copy(update=dict(options))
        return await asyncio.to_thread(_store_job, caller, job_id, query, upload, idempotency_key)


@router.get("")
def list_jobs(caller: Searcher, query: Annotated[JobsQuery, Query()]) -> Page[JobItem]:
    """List jobs, newest first. A key with the identify role sees only its own."""
    with caller.service.database.read() as db:
        return Page[JobItem].of(jobs.list_jobs(db, caller.key, query), query.limit)


@router.get("/{job_id}")
def read_job(caller: Searcher, job_id: Id) -> JobItem:
    with caller.service.database.read() as db:
        return JobItem(**jobs.get_job(db, job_id, caller.key))


@router.delete("/{job_id}", status_code=204)
def cancel_job(caller: Searcher, job_id: Id) -> None:
    """Stop a job and delete its recording. Its sightings so far stay."""
    with caller.service.database.write(essential=True) as db:
        job = jobs.get_job(db, job_id, caller.key)
        if job["key"] != caller.key.name and not caller.key.has_role("admin"):
            raise Problem(403, "role_forbidden", "Only the key that sent a job, or an admin key, may cancel it.")
        if jobs.end_job(db, job_id, None, "cancelled"):
            audit.record_events(db, [caller.event("cancel_job", gallery=job["gallery"], details={"job": job_id})])
        elif job["state"] != "cancelled":
            raise Conflict("job_ended", "The job has already ended, and its recording is deleted.")
    Recordings(caller.service.settings).delete(job_id)


def _check_gallery(caller: Caller, gallery: str) -> None:
    with caller.service.database.read() as db:
        catalog.get_state(db, gallery)


def _count_queued_bytes(caller: Caller, recordings: Recordings) -> int:
    """The total size of the recordings of the caller's unfinished jobs."""
    with caller.service.database.read() as db:
        job_ids = [job_id for job_id, key_name in jobs.list_unfinished(db).items() if key_name == caller.key.name]
    byte_count = 0
    for job_id in job_ids:
        with suppress(FileNotFoundError):  # the job has just ended
            byte_count += recordings.path(job_id).stat().st_size
    return byte_count


def _store_job(
    caller: Caller, job_id: str, query: JobQuery, upload: ReceivedRecording, idempotency_key: str | None
) -> JobItem:
    recordings = Recordings(caller.service.settings)
    with closing(recordings.open_video(job_id, query.get_video_options())) as recording:
        recorded_at = query.recorded_at.timestamp() if query.recorded_at else recording.recorded_at
    request_columns = jobs.build_request_columns(query, upload.digest, recorded_at)
    columns = request_columns | {"id": job_id, "filename": upload.filename, "size_bytes": upload.size_bytes}
    with caller.service.database.write() as db:
        job = jobs.create_job(db, caller.key, query.gallery, idempotency_key, columns)
    if job["id"] != job_id:
        recordings.delete(job_id)
        request_columns["gallery"] = query.gallery
        if changed := [name for name, value in request_columns.items() if job[name] != value]:
            raise Problem(
                422,
                "idempotency_key_reused",
                f"This Idempotency-Key was sent for the job {job['id']}, which has another {', '.join(changed)}. "
                "Give each request its own key.",
            )
    return JobItem(**job)

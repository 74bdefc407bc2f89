"""Jobs. A job's row is its source of truth, and the queue only decides which process runs it."""

import hashlib
import time
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.errors import NotFound
from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.database import insert_if_absent
from gaitdef.gallery.storage.schema import galleries
from gaitdef.model.decode.timeline import Coverage
from gaitdef.model.passes import GEOMETRY_ADVICE, NO_PERSON_DETAIL
from gaitdef.service import metrics
from gaitdef.service.schemas.requests import VideoFields
from gaitdef.service.schemas.streams import JobQuery, JobsQuery
from gaitdef.service.storage import audit, budget, feed
from gaitdef.service.storage.counters import TrackCounters, allocate_number
from gaitdef.service.storage.keys import SERVICE, Key
from gaitdef.service.storage.schema import jobs, keys, sightings
from gaitdef.service.vocabulary import JobState

_IS_UNFINISHED = jobs.c.state.in_(("queued", "running"))
_SELECT = sa.select(
    jobs,
    galleries.c.name.label("gallery"),
    sa.select(sa.func.count()).where(sightings.c.job == jobs.c.id).scalar_subquery().label("sightings"),
).join_from(jobs, galleries)


def build_request_columns(query: JobQuery, digest: str, recorded_at: float | None) -> dict[str, Any]:
    """The columns in which two requests for a job differ, unless one repeats the other."""
    return query.model_dump(mode="json", include={"source", "fps", "budget", "region", "line"}) | {
        "video_options": query.model_dump(include=set(VideoFields.model_fields), exclude_none=True),
        "input_digest": digest,
        "recorded_at": recorded_at,
    }


def create_job(
    db: sa.Connection, key: Key, gallery: str, idempotency_key: str | None, columns: dict[str, Any]
) -> dict[str, Any]:
    """Stores a job with `columns` and returns it. If `key` has sent `idempotency_key` before, returns that job."""
    row = columns | {"state": "queued", "run": 0, "position": {}, "progress": 0, "created_at": time.time()}
    row |= {"gallery_id": catalog.lock_gallery_id(db, gallery), "tally": vars(TrackCounters())}
    row |= {"key": key.name, "scope": None if key.has_role("enrol") else key.name, "coverage": vars(Coverage())}
    row["idempotency_digest"] = digest = idempotency_key and _hash_idempotency_key(key, idempotency_key)
    if not db.scalar(insert_if_absent(db, jobs).values(**row, number=allocate_number(db)).returning(jobs.c.id)):
        return _fetch_items(db, _SELECT.where(jobs.c.idempotency_digest == digest))[0]
    fields = {"gallery": gallery, "input_digest": columns["input_digest"], "source": columns["source"]}
    details = {"job": columns["id"], "budget": columns["budget"]}
    audit.record_events(db, [audit.Event("create_job", key.name, details=details, **fields)])
    return get_job(db, columns["id"], key)


def _hash_idempotency_key(key: Key, idempotency_key: str) -> str:
    return hashlib.sha256(f"{key.name}/{idempotency_key}".encode()).hexdigest()


def find_jobs(db: sa.Connection, job_ids: Collection[str]) -> list[dict[str, Any]]:
    return _fetch_items(db, _SELECT.where(jobs.c.id.in_(job_ids)))


def get_job(db: sa.Connection, job_id: str, key: Key) -> dict[str, Any]:
    if not (items := _fetch_items(db, _select_visible(key).where(jobs.c.id == job_id))):
        raise NotFound("job", "GET /jobs lists those that this key may see.")
    return items[0]


def list_jobs(db: sa.Connection, key: Key, query: JobsQuery) -> list[dict[str, Any]]:
    """Returns a page of the jobs that `key` may see, newest first."""
    filters = {galleries.c.name: query.gallery, jobs.c.state: query.state, jobs.c.source: query.source}
    filters[jobs.c.idempotency_digest] = query.idempotency_key and _hash_idempotency_key(key, query.idempotency_key)
    statement = _select_visible(key).where(*(column == value for column, value in filters.items() if value is not None))
    if query.cursor is not None:
        statement = statement.where(jobs.c.number < query.cursor)
    return _fetch_items(db, statement.order_by(jobs.c.number.desc()).limit(query.limit + 1))


def list_unfinished(db: sa.Connection) -> dict[str, str]:
    """The name of each unfinished job's key, by job id, oldest first."""
    rows = db.execute(sa.select(*jobs.c["id", "key"]).where(_IS_UNFINISHED).order_by(jobs.c.number))
    return {row.id: row.key for row in rows}


def get_saved_seconds(db: sa.Connection, job_id: str) -> float:
    """The position in the recording of the job's latest save."""
    return float((db.scalar(sa.select(jobs.c.position).where(jobs.c.id == job_id)) or {}).get("seconds", 0))


def list_revoked(db: sa.Connection) -> dict[str, str]:
    """The gallery of each unfinished job whose key is revoked, by job id."""
    query = sa.select(jobs.c.id, galleries.c.name).join_from(jobs, galleries).join(keys, keys.c.name == jobs.c.key)
    return {row.id: row.name for row in db.execute(query.where(_IS_UNFINISHED, keys.c.revoked_at.is_not(None)))}


def cancel_revoked(db: sa.Connection) -> Collection[str]:
    """Cancel the jobs of `list_revoked`, and return their ids."""
    error = {"code": "key_revoked", "detail": "The job's key was revoked. Send the recording with another key."}
    for job_id, gallery in (galleries_by_job := list_revoked(db)).items():
        if end_job(db, job_id, None, "cancelled", error=error):
            audit.record_events(db, [audit.Event("cancel_job", SERVICE, gallery=gallery, details={"job": job_id})])
    return galleries_by_job.keys()


def begin_run(db: sa.Connection, job_id: str) -> sa.RowMapping | None:
    """Take the job over from any earlier run. Returns its row, or None if it has ended."""
    run_columns = {"state": "running", "run": jobs.c.run + 1}
    if not db.execute(jobs.update().where(jobs.c.id == job_id, _IS_UNFINISHED).values(run_columns)).rowcount:
        return None
    return db.execute(_SELECT.where(jobs.c.id == job_id)).mappings().one()


def update_job(db: sa.Connection, job_id: str, run: int | None, **columns: object) -> bool:
    """False, with nothing changed, if the job has ended or a later run has taken it over."""
    statement = jobs.update().where(jobs.c.id == job_id, _IS_UNFINISHED)
    return bool(db.execute((statement if run is None else statement.where(jobs.c.run == run)).values(columns)).rowcount)


def end_job(db: sa.Connection, job_id: str, run: int | None, state: JobState, **columns: object) -> bool:
    """Ends the job and stores its sightings. False, with nothing changed, where `update_job` gives False."""
    gallery_id = db.scalar(sa.select(jobs.c.gallery_id).where(jobs.c.id == job_id))
    if not (gallery_id and catalog.lock_gallery(db, gallery_id)):
        return False
    if not update_job(db, job_id, run, state=state, finished_at=time.time(), **columns):
        return False
    job = db.execute(_SELECT.where(jobs.c.id == job_id)).mappings().one()
    db.execute(jobs.update().where(jobs.c.id == job_id).values(tally=vars(budget.release_matches(db, job))))
    feed.publish_job(db, job["gallery"], job_id)
    metrics.jobs.labels(state).inc()
    return True


def _select_visible(key: Key) -> sa.Select[Any]:
    """Selects the jobs that `key` may see. A key below the enrol role sees only its own."""
    statement = _SELECT if key.has_role("enrol") else _SELECT.where(jobs.c.key == key.name)
    return statement if key.galleries is None else statement.where(galleries.c.name.in_(key.galleries))


def _fetch_items(db: sa.Connection, statement: sa.Select[Any]) -> list[dict[str, Any]]:
    items = []
    for row in db.execute(statement).mappings():
        coverage = row["coverage"] and Coverage(**row["coverage"])
        derived = {
            "job_id": row["id"],
            "cursor": row["number"],
            "seconds": round(row["position"].get("seconds", 0), 3),
            "searched_seconds": coverage.searched_seconds if coverage else None,
            "gaps": coverage.gaps if coverage else [],
            "remedy": _get_remedy(TrackCounters(**row["tally"]))
            if row["state"] == "done" and not row["sightings"]
            else None,
        }
        items.append({**row, **row["tally"], **(row["video_options"] or {}), **derived})
    return items


def _get_remedy(counters: TrackCounters) -> str:
    """What /identify would advise for a recording with these `counters` and no match."""
    if counters.repeated_sightings:
        return "Its sightings were all given before, by an overlapping recording or a camera. List them by `source`."
    if counters.tracks:
        return f"People were seen, but none matches anyone who is enrolled. {GEOMETRY_ADVICE}"
    return counters.last_refusal["detail"] if counters.last_refusal else NO_PERSON_DETAIL

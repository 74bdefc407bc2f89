"""Health, readiness, the model, and the web console's files, session and samples."""

import base64
import hashlib
import re
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field

from gaitdef.gallery.storage import catalog
from gaitdef.service import metrics
from gaitdef.service.api.access import CONSOLE_FILES, Monitor, Searcher
from gaitdef.service.api.problems import Problem
from gaitdef.service.pipeline.service import Service
from gaitdef.service.schemas.requests import Id
from gaitdef.service.schemas.responses import Status
from gaitdef.service.vocabulary import Role

router = APIRouter(tags=["status"])
_NO_KEY: dict[str, Any] = {"security": []}
# Browsers accept only an inline import map, so the policy allows it by its hash.
[_IMPORT_MAP] = re.findall(r'(?s)<script type="importmap">(.*?)</script>', CONSOLE_FILES["/"].read_text())
_IMPORT_MAP_HASH = base64.b64encode(hashlib.sha256(_IMPORT_MAP.encode()).digest()).decode()
# The page holds an API key, so this policy forbids requests to other origins and parsing strings as HTML.
_CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src 'self' 'sha256-{_IMPORT_MAP_HASH}'; style-src 'self'; connect-src 'self'; "
    "img-src data:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)


@router.get("/healthz", openapi_extra=_NO_KEY)
async def health() -> Status:
    """The process is alive."""
    return Status(status="ok")


@router.get("/readyz", openapi_extra=_NO_KEY)
def readiness(request: Request) -> Status:
    """The model works, the database answers and has room, and walks from an earlier model have been re-embedded."""
    service: Service = request.state.service
    with service.database.read() as db:
        catalog.list_states(db)
    if service.database.is_full():
        raise Problem(503, "storage_full", "The database's disk is full. Erasure and revocation still work.")
    if not service.is_embedder_healthy():
        raise Problem(503, "embedder_failing", "The model keeps failing, as it does when a GPU is lost. See the log.")
    if request.state.duties.is_job_queue_failing:
        raise Problem(503, "job_queue_failing", "Jobs are waiting, and the job queue keeps failing. See the log.")
    if not service.background_tasks.caught_up:
        raise Problem(503, "gallery_reembedding", "Walks are being re-embedded. GET /galleries shows the progress.")
    return Status(status="ready")


@router.get("/metrics", response_class=PlainTextResponse)
def read_metrics(_caller: Monitor) -> Response:
    """Prometheus metrics, summed over this server's workers and all galleries. They name no subject, gallery or key."""
    return Response(metrics.render_metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/model")
async def describe_model(caller: Searcher) -> dict[str, Any]:
    """The model in use: its fingerprint, preprocessing, device, and the terms of its training data."""
    return caller.service.embedder.describe()


class Session(BaseModel):
    name: str = Field(examples=["front-desk"])
    role: Role
    galleries: list[str] | None
    samples: list[str] = Field(description="Files under /samples. Only `gaitdef demo` has any.")


def _add_file_route(url_path: str, file: Path) -> None:
    @router.get(url_path, include_in_schema=False)
    async def send() -> Response:
        # Without `no-cache`, a browser may mix cached modules of the previous release with new ones.
        return FileResponse(
            file, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY, "Cache-Control": "no-cache"}
        )


for _url_path, _file in CONSOLE_FILES.items():
    _add_file_route(_url_path, _file)


@router.get("/session")
async def describe_key(caller: Searcher) -> Session:
    """The key that made this request."""
    return Session(**vars(caller.key), samples=list(caller.request.app.state.samples))


@router.get("/samples/{name}", include_in_schema=False)
async def read_sample(caller: Searcher, name: Id) -> Response:
    if (sample := caller.request.app.state.samples.get(name)) is None:
        raise Problem(404, "sample_not_found", "There is no such sample. GET /session lists them.")
    return Response(sample, media_type="application/octet-stream")

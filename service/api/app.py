"""The ASGI application, and the middleware that logs each request and records its metrics."""

import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gaitdef.model.embedder import Embedder
from gaitdef.model.kernels import run_in_thread
from gaitdef.model.runtime.devices import get_device_name
from gaitdef.service import metrics, settings
from gaitdef.service.api import problems
from gaitdef.service.api.access import Authentication
from gaitdef.service.api.admission import Admission, BodyLimits
from gaitdef.service.api.routes import (
    accountability,
    cameras,
    galleries,
    jobs,
    reviews,
    search,
    sightings,
    status,
    subjects,
    trials,
    walks,
)
from gaitdef.service.pipeline.service import Service
from gaitdef.service.settings import Settings
from gaitdef.service.streams.workers import Workers
from gaitdef.service.vocabulary import ID_PATTERN

_POLLED_ROUTES = {"health", "readiness", "read_metrics"}
_STAGE_PATTERN = re.compile(r"(\w+);dur=([\d.]+)")
log = logging.getLogger("gaitdef")


# Gives each request an id, logs it and records its metrics.
# Requests are logged by route name, never by URL: a URL may hold a subject id, and erasure cannot reach logs.


class RequestLogger:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time, client_request_id = time.perf_counter(), Headers(scope=scope).get("x-request-id", "")
        request_id = client_request_id if re.fullmatch(ID_PATTERN, client_request_id) else secrets.token_hex(16)
        settings.request_id.set(request_id)  # not reset: the server logs a crash after this returns, in the same task

        async def send_observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                _record_response(scope, message, time.perf_counter() - start_time)
            await send(message)

        await self.app(scope, receive, send_observed)


def _record_response(scope: Scope, start_message: Message, seconds: float) -> None:
    route, status = getattr(scope.get("route"), "name", "none"), start_message["status"]
    metrics.requests.labels(route, status).inc()
    metrics.request_seconds.labels(route).observe(seconds)
    for stage, duration in _STAGE_PATTERN.findall(Headers(raw=start_message["headers"]).get("server-timing", "")):
        metrics.stage_seconds.labels(stage).observe(float(duration) / 1000)
    key, ms = scope["state"].get("key"), round(seconds * 1000, 1)
    fields = {"route": route, "status": status, "ms": ms, "key": key.name if key else None}
    level = logging.DEBUG if route in _POLLED_ROUTES else logging.INFO
    log.log(level, "%s answered %d in %.1f ms", route, status, ms, extra=fields)


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        return RequestLogger(super().build_middleware_stack())  # outermost, so that it sees a 500 too

    def openapi(self) -> dict[str, Any]:
        """Adds what the key check and the error handlers do, which FastAPI cannot see."""
        if self.openapi_schema:
            return self.openapi_schema
        schema = super().openapi()
        schema["security"] = [{"key": []}]
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        problem = problems.ProblemDocument.model_json_schema(ref_template="#/components/schemas/{model}")
        del problem["$defs"]  # the replies define these too
        schema["components"]["schemas"]["Problem"] = problem
        return schema


def _load_embedder(settings: Settings) -> Embedder:
    embedder = Embedder(settings.model, settings.device)
    log.info("The model runs on %s, in %s.", get_device_name(embedder.device), embedder.describe()["precision"])
    return embedder


def create_app(settings: Settings | None = None, embedder: Embedder | None = None) -> FastAPI:
    resolved_settings = settings or Settings()
    model = embedder or run_in_thread(lambda: _load_embedder(resolved_settings))

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[dict[str, object]]:
        with closing(Service(resolved_settings, model)) as service, closing(Workers(service)) as workers:
            admission = Admission(resolved_settings.max_pending, resolved_settings.max_pending_mb << 20)
            yield {"service": service, "duties": workers, "admission": admission, "streams": Counter[str]()}

    problem = {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    app = _App(
        title="gaitdef",
        summary="Gait identification: walking silhouettes in, a name or 'unknown' out.",
        version=version("gaitdef"),
        lifespan=lifespan,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # they record URLs, which hold subject ids
        docs_url=None,  # these pages load scripts from other sites
        redoc_url=None,
        redirect_slashes=False,  # an empty id in a DELETE must not lead to its parent
        generate_unique_id_function=lambda route: route.name,
        responses={"default": {"description": "A problem document (RFC 9457).", "content": problem}},
        exception_handlers=dict.fromkeys(problems.HANDLED_ERRORS, problems.handle_error),
    )
    app.state.samples = {}  # files by name, for the console to offer; the demo fills it
    app.add_middleware(BodyLimits)
    app.add_middleware(Authentication)  # added last, so it runs first
    for router in (
        search.router,
        walks.router,
        walks.pictures_router,
        galleries.router,
        subjects.router,
        trials.router,
        jobs.router,
        cameras.router,
        sightings.router,
        reviews.router,
        accountability.router,
        status.router,
    ):
        app.include_router(router)
    return app

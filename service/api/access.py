"""Authentication and authorisation: whether a request's key is valid, and what it may do."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from gaitdef.gallery.errors import GalleryError
from gaitdef.service.api.problems import Problem, convert_to_problem
from gaitdef.service.pipeline.service import Service
from gaitdef.service.storage.audit import Event
from gaitdef.service.storage.keys import Key
from gaitdef.service.vocabulary import Role

# The console's static files, by URL path. They hold no data, so they are served without a key.
_CONSOLE_DIRECTORY = Path(__file__).parents[1] / "console"
CONSOLE_FILES = {
    f"/console/{file.relative_to(_CONSOLE_DIRECTORY)}": file
    for file in _CONSOLE_DIRECTORY.rglob("*.*")
    if file.suffix != ".ts"
}
CONSOLE_FILES["/"] = _CONSOLE_DIRECTORY / "index.html"

PUBLIC_PATHS = {"/healthz", "/readyz", "/openapi.json", *CONSOLE_FILES}
_SECURITY_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


@dataclass(frozen=True)
class Caller:
    request: Request
    service: Service
    key: Key

    def require(self, gallery: str) -> None:
        if not self.key.can_access(gallery):
            raise Problem(403, "gallery_forbidden", "This key is limited to other galleries. Ask an admin for one.")

    def event(self, action: str, **fields: Any) -> Event:
        return Event(action, self.key.name, **fields)


def _make_caller_dependency(role: Role, *, all_galleries: bool = False) -> Callable[[Request], Awaitable[Caller]]:
    async def authorise_request(request: Request) -> Caller:
        caller = Caller(request, request.state.service, request.state.key)
        if not caller.key.has_role(role):
            raise Problem(403, "role_forbidden", f"This needs a key with the {role} role. Ask an admin for one.")
        if all_galleries and caller.key.galleries is not None:
            raise Problem(403, "gallery_forbidden", "This needs a key that is not limited to galleries.")
        if "gallery" in request.path_params:
            caller.require(request.path_params["gallery"])
        return caller

    return authorise_request


Searcher = Annotated[Caller, Depends(_make_caller_dependency("identify"))]
Monitor = Annotated[
    Caller, Depends(_make_caller_dependency("monitor", all_galleries=True))
]  # sees totals over all galleries
Enroller = Annotated[Caller, Depends(_make_caller_dependency("enrol"))]
Admin = Annotated[Caller, Depends(_make_caller_dependency("admin"))]
Owner = Annotated[Caller, Depends(_make_caller_dependency("admin", all_galleries=True))]


class Authentication:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] != "http":  # refuse WebSockets, since keys are checked only for HTTP
            return await WebSocketClose(WS_1008_POLICY_VIOLATION)(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        state, headers = scope["state"], Headers(scope=scope)
        if scope["path"].removeprefix(scope.get("root_path", "")) not in PUBLIC_PATHS:
            try:
                state["key"] = await _authenticate_request(state["service"], headers)
            except (Problem, GalleryError) as error:
                return await convert_to_problem(error).response()(scope, receive, send_with_headers)
        await self.app(scope, receive, send_with_headers)


async def _authenticate_request(service: Service, headers: Headers) -> Key:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        code, detail = "key_missing", "Send a key as 'Authorization: Bearer KEY'. `gaitdef keys create` makes one."
    elif key := await service.authenticate(secret.strip()):
        return key
    else:
        code, detail = "key_invalid", "This key is unknown or revoked. `gaitdef keys create` makes a new one."
    raise Problem(401, code, detail, {"WWW-Authenticate": "Bearer"})

"""Live cameras, and the webhooks that receive their events."""

import threading
from collections.abc import Collection
from typing import Annotated, Any, get_args

import sqlalchemy as sa
from fastapi import APIRouter, Query, Response

from gaitdef.model.errors import CameraError
from gaitdef.service.api.access import Admin
from gaitdef.service.api.problems import Problem
from gaitdef.service.schemas.requests import Id, NamePage
from gaitdef.service.schemas.responses import Page
from gaitdef.service.schemas.streams import (
    CameraItem,
    CameraSettings,
    CameraUpdate,
    CreatedWebhook,
    NewWebhook,
    WebhookItem,
)
from gaitdef.service.storage import audit, cameras, events, sightings
from gaitdef.service.vocabulary import Verdict

router = APIRouter(tags=["watching"])
_MAX_PICTURES = 4  # at once. Each holds a request thread for as long as its camera takes to answer
_PICTURE_SLOTS = threading.BoundedSemaphore(_MAX_PICTURES)


@router.put("/cameras/{camera}")
def set_camera(caller: Admin, camera: Id, settings: CameraSettings) -> CameraItem:
    """Start watching a camera, or replace its settings."""
    caller.require(settings.gallery)
    with caller.service.database.write() as db:
        cameras.put_camera(db, camera, settings, caller.key)
        return _read_item(db, camera, None)


@router.patch("/cameras/{camera}")
def update_camera(caller: Admin, camera: Id, changes: CameraUpdate) -> CameraItem:
    """Change some of a camera's settings, and keep the others."""
    if "gallery" in changes.model_fields_set:
        caller.require(changes.gallery)
    with caller.service.database.write() as db:
        cameras.update_camera(db, camera, changes, caller.key)
        return _read_item(db, camera, None)


@router.get("/cameras")
def list_cameras(caller: Admin, page: Annotated[NamePage, Query()]) -> Page[CameraItem]:
    with caller.service.database.read() as db:
        rows = _add_verdicts(db, cameras.list_cameras(db, caller.key.galleries, page.cursor or "", page.limit + 1))
    return Page[CameraItem].of(rows, page.limit)


@router.get("/cameras/{camera}")
def read_camera(caller: Admin, camera: Id) -> CameraItem:
    with caller.service.database.read() as db:
        return _read_item(db, camera, caller.key.galleries)


@router.get("/cameras/{camera}/picture", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
def read_camera_picture(caller: Admin, camera: Id) -> Response:
    """The camera's whole upright picture as it is now, on which to draw `region` and `line`. It is not stored."""
    from gaitdef.service.streams.camera_worker import capture_picture  # FFmpeg is slow to load

    with caller.service.database.read() as db:
        row = cameras.get_camera(db, camera, caller.key.galleries)
    if not _PICTURE_SLOTS.acquire(blocking=False):
        raise Problem(429, "overloaded", f"{_MAX_PICTURES} cameras' pictures are being fetched. Retry shortly.")
    try:
        picture = capture_picture(row)
    except CameraError as error:
        raise Problem(502, error.code, error.detail) from None
    finally:
        _PICTURE_SLOTS.release()
    with caller.service.database.write() as db:
        audit.record_events(db, [caller.event("view_camera", gallery=row["gallery"], source=camera)])
    return Response(picture, media_type="image/jpeg")


@router.delete("/cameras/{camera}", status_code=204)
def remove_camera(caller: Admin, camera: Id) -> None:
    """Stop watching a camera, and erase its URL. Its sightings stay."""
    with caller.service.galleries.begin_erasure() as db:
        cameras.remove_camera(db, camera, caller.key)


@router.post("/webhooks", status_code=201)
def create_webhook(caller: Admin, new: NewWebhook) -> CreatedWebhook:
    """Send each later event of GET /events to a URL."""
    for gallery in new.galleries or ():
        caller.require(gallery)
    with caller.service.database.write() as db:
        return CreatedWebhook(**events.create_webhook(db, new, caller.key))


@router.get("/webhooks")
def list_webhooks(caller: Admin, page: Annotated[NamePage, Query()]) -> Page[WebhookItem]:
    with caller.service.database.read() as db:
        return Page[WebhookItem].of(events.list_webhooks(db, caller.key, page.cursor or ""), page.limit)


@router.delete("/webhooks/{webhook_id}", status_code=204)
def remove_webhook(caller: Admin, webhook_id: Id) -> None:
    with caller.service.galleries.begin_erasure() as db:
        events.remove_webhook(db, webhook_id, caller.key)


def _read_item(db: sa.Connection, camera: str, gallery_names: Collection[str] | None) -> CameraItem:
    return CameraItem(**_add_verdicts(db, [cameras.get_camera(db, camera, gallery_names)])[0])


def _add_verdicts(db: sa.Connection, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    counts = sightings.count_verdicts(db)
    return [
        row | {f"{verdict}_sightings": counts[row["gallery_id"], row["name"], verdict] for verdict in get_args(Verdict)}
        for row in rows
    ]

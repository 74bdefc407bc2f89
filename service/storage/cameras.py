"""Cameras' settings and status, and the leases that assign each worker to one process."""

import time
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.errors import Conflict, NotFound
from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.database import insert_if_absent
from gaitdef.gallery.storage.encryption import get_keyring
from gaitdef.gallery.storage.schema import galleries, generate_id
from gaitdef.service.schemas.streams import CameraSettings, CameraStatus, CameraUpdate
from gaitdef.service.storage import audit
from gaitdef.service.storage.connections import LOGGED_CAMERA_SETTINGS, get_origin
from gaitdef.service.storage.counters import TrackCounters, allocate_number
from gaitdef.service.storage.keys import Key
from gaitdef.service.storage.schema import camera_changes, cameras, leases

LEASE_SECONDS = 12.0

_COLUMNS = cameras.c[
    "name", "id", "gallery_id", "region", "line", "budget", "status", "tally", "url", "origin", "video_options"
]
_COLUMN_SETTINGS = {"url", "gallery", "region", "line", "budget"}  # the others are stored in `video_options`
_UNDECRYPTABLE = CameraStatus(
    state="offline",
    detail="Its URL cannot be decrypted. Give the URL again, or set GAITDEF_ENCRYPTION_KEY_FILE to the original key.",
)
_SELECT = sa.select(*_COLUMNS, galleries.c.name.label("gallery")).join_from(cameras, galleries)


# Leases, which assign each camera or webhook to one process at a time, and expire if that process dies.
# A lease is named by its kind and an id, such as `camera:5f0c…`. Each process also leases `process:` and its own id, to
# show that it is alive.


def get_lease_holders(db: sa.Connection) -> dict[str, str]:
    """Returns the holder of each unexpired lease, by the lease's name."""
    query = sa.select(*leases.c["duty", "holder"]).where(leases.c.expires_at > _get_database_time(db))
    return {row.duty: row.holder for row in db.execute(query)}


def holds_lease(db: sa.Connection, holder: str, lease: str) -> bool:
    """Whether `holder` has `lease`. If so, no other process can acquire it until this transaction ends."""
    return bool(db.scalar(sa.select(leases.c.holder).where(leases.c.duty == lease).with_for_update()) == holder)


def renew_leases(db: sa.Connection, holder: str, requested: Collection[str]) -> set[str]:
    """Renew or acquire the `requested` leases that no one else holds, and release the rest. Returns those held."""
    now, is_holder = _get_database_time(db), leases.c.holder == holder
    db.execute(
        leases.delete().where(sa.case((is_holder, leases.c.duty.not_in(requested)), else_=leases.c.expires_at <= now))
    )
    held_leases = set(
        db.scalars(leases.update().where(is_holder).values(expires_at=now + LEASE_SECONDS).returning(leases.c.duty))
    )
    for lease in sorted(set(requested) - held_leases):
        claim = insert_if_absent(db, leases).values(duty=lease, holder=holder, expires_at=now + LEASE_SECONDS)
        held_leases.update(db.scalars(claim.returning(leases.c.duty)))
    return held_leases


def _get_database_time(db: sa.Connection) -> float:
    """The database's time, since replicas' clocks may differ."""
    if db.dialect.name == "sqlite":
        return time.time()
    return float(db.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())


def get_lease_name(camera_id: str) -> str:
    return f"camera:{camera_id}"


def put_camera(db: sa.Connection, name: str, settings: CameraSettings, key: Key) -> None:
    """Adds the camera `name`, or replaces all its settings. Its counters are kept."""
    columns = {
        "gallery_id": catalog.lock_gallery_id(db, settings.gallery),
        "video_options": settings.model_dump(mode="json", exclude=_COLUMN_SETTINGS, exclude_none=True) or None,
        **settings.model_dump(mode="json", include={"region", "line", "budget"}),
    }
    row = columns | {"id": generate_id(), "status": CameraStatus().model_dump()}
    row |= {"url": get_keyring(db).encrypt_text(settings.url), "origin": get_origin(settings.url)}
    insertion = insert_if_absent(db, cameras).values(**row, name=name, tally=vars(TrackCounters()))
    url_changed = True
    if not db.scalar(insertion.returning(cameras.c.id)):
        if not (stored := _lock_camera(db, name, key)):
            raise Conflict("camera_exists", "A camera of another gallery has that name. Choose another.")
        url_changed = stored["url"] != settings.url
        if not url_changed and all(stored[column] == value for column, value in columns.items()):
            return
        db.execute(cameras.update().where(cameras.c.name == name).values(row))
    details = {column: row[column] for column in LOGGED_CAMERA_SETTINGS} | {"url_changed": url_changed}
    audit.record_events(
        db, [audit.Event("set_camera", key.name, gallery=settings.gallery, source=name, details=details)]
    )


def update_camera(db: sa.Connection, name: str, changes: CameraUpdate, key: Key) -> None:
    """Changes the settings that are set in `changes`, and keeps the others."""
    catalog.lock_gallery(
        db, get_camera(db, name, key.galleries)["gallery_id"]
    )  # every writer locks the gallery before the camera
    if not (stored := _lock_camera(db, name, key)):
        raise _make_not_found()
    settings = {setting: stored[setting] for setting in CameraSettings.model_fields if setting in stored}
    settings |= changes.model_dump(exclude_unset=True)
    if settings["url"] is None:
        raise Conflict("url_required", "The camera's stored URL cannot be decrypted. Give `url` too.")
    put_camera(db, name, CameraSettings.model_validate(settings), key)


def _lock_camera(db: sa.Connection, name: str, key: Key) -> dict[str, Any] | None:
    return next(
        iter(_fetch_items(db, _SELECT.where(cameras.c.name == name).with_for_update(of=cameras), key.galleries)), None
    )


def _make_not_found() -> NotFound:
    return NotFound("camera", "GET /cameras lists them.")


def remove_camera(db: sa.Connection, name: str, key: Key) -> None:
    """Deletes the camera `name`. Its sightings are kept."""
    camera = get_camera(db, name, key.galleries)
    db.execute(cameras.delete().where(cameras.c.id == camera["id"]))
    audit.record_events(db, [audit.Event("remove_camera", key.name, gallery=camera["gallery"], source=name)])


def get_camera(db: sa.Connection, name: str, gallery_names: Collection[str] | None) -> dict[str, Any]:
    if not (items := _fetch_items(db, _SELECT.where(cameras.c.name == name), gallery_names)):
        raise _make_not_found()
    return items[0]


def list_cameras(
    db: sa.Connection, gallery_names: Collection[str] | None = None, after: str = "", limit: int | None = None
) -> list[dict[str, Any]]:
    return _fetch_items(db, _SELECT.where(cameras.c.name > after).order_by(cameras.c.name).limit(limit), gallery_names)


def report_status(db: sa.Connection, camera: dict[str, Any], status: CameraStatus, counters: TrackCounters) -> bool:
    """Store a camera's status, and add a change of state to the feed. False if it has been removed or changed."""
    is_camera = cameras.c.id == camera["id"]
    if (previous_status := db.scalar(sa.select(cameras.c.status).where(is_camera).with_for_update())) is None:
        return False
    db.execute(cameras.update().where(is_camera).values(status=status.model_dump(), tally=vars(counters)))
    if previous_status["state"] != status.state:
        columns = {"gallery_id": camera["gallery_id"], "camera": camera["name"], "created_at": time.time()}
        change = status.model_dump(include={"state", "detail"})
        db.execute(camera_changes.insert().values(**columns, **change, number=allocate_number(db)))
    return True


def _fetch_items(
    db: sa.Connection, query: sa.Select[Any], gallery_names: Collection[str] | None
) -> list[dict[str, Any]]:
    rows = (
        db.execute(query if gallery_names is None else query.where(galleries.c.name.in_(gallery_names)))
        .mappings()
        .all()
    )
    lease_holders, items = get_lease_holders(db) if rows else {}, []
    for row in rows:
        counters = TrackCounters(**row["tally"])
        status = row["status"] if get_lease_name(row["id"]) in lease_holders else CameraStatus().model_dump()
        if (url := get_keyring(db).decrypt_text(row["url"])) is None:
            status = _UNDECRYPTABLE.model_dump()
        expected = min(counters.tracks_per_day * (counters.false_match_target or 0), row["budget"])
        derived = {"camera": row["name"], "cursor": row["name"], "url": url, **(row["video_options"] or {})}
        items.append({**row, **row["tally"], **status, **derived, "expected_false_sightings_per_day": expected})
    return items

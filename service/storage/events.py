"""The ordered feed of sightings, corrections, finished jobs and cameras' states, and each webhook's position in it."""

import base64
import secrets
import time
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.errors import NotFound
from gaitdef.gallery.storage.encryption import get_keyring
from gaitdef.gallery.storage.schema import galleries, generate_id
from gaitdef.service.schemas.streams import CameraChange, Erasure, FeedEvent, JobItem, NewWebhook, SightingItem
from gaitdef.service.storage import audit, jobs, sightings
from gaitdef.service.storage.connections import get_origin
from gaitdef.service.storage.counters import get_latest_number
from gaitdef.service.storage.keys import Key
from gaitdef.service.storage.schema import camera_changes, feed, keys, webhooks
from gaitdef.service.storage.schema import jobs as jobs_table
from gaitdef.service.storage.schema import sightings as sightings_table

POLL_SECONDS = 0.2  # seconds between polls of the feed
_SELECT_CHANGES = sa.select(camera_changes, galleries.c.name.label("gallery")).join_from(camera_changes, galleries)
_SELECT_FEED = sa.select(feed).where(
    feed.c.reference.is_(None)
    | sa.exists().where(sightings_table.c.search_id == feed.c.reference)
    | sa.exists().where(jobs_table.c.id == feed.c.reference)
)

_IS_REVOKED = sa.exists().where(keys.c.name == webhooks.c.key, keys.c.revoked_at.is_not(None))
_SELECT = sa.select(
    *webhooks.c["key", "galleries", "delivered", "retry_at", "created_at", "url", "secret", "origin"],
    webhooks.c.id.label("webhook_id"),
    webhooks.c.id.label("cursor"),
    sa.case((_IS_REVOKED, "Its key was revoked."), else_=webhooks.c.failure).label("failure"),
).order_by(webhooks.c.id)


def get_latest_event_number(db: sa.Connection, gallery_names: Collection[str] | None) -> int:
    """The number of the latest event in `gallery_names`, or in any gallery if that is None, or 0 if there is none.

    Numbers are times, so a reader must not be given one from a gallery that it cannot access.
    """
    latest_number, event_numbers = get_latest_number(db), [0]  # an event after `latest_number` may be in any table
    for table in (sightings_table, camera_changes, feed):
        query = sa.select(sa.func.max(table.c.number)).where(table.c.number <= latest_number)
        event_numbers.append(db.scalar(query.where(_is_in_galleries(table, gallery_names))) or 0)
    return max(event_numbers)


def list_events_after(
    db: sa.Connection, number: int, gallery_names: Collection[str] | None, limit: int
) -> tuple[list[FeedEvent], int]:
    """The next events in the galleries `gallery_names`, or in any if that is None, and the number to resume from.

    Each shows its sighting or job as it is now, and is left out if that has been erased.
    """
    latest_number = get_latest_number(db)
    if latest_number <= number:
        return [], number

    def read_rows(table: sa.Table, query: sa.Select[Any]) -> Sequence[sa.RowMapping]:
        query = query.where(table.c.number.between(number + 1, latest_number), _is_in_galleries(table, gallery_names))
        return db.execute(query.order_by(table.c.number).limit(limit)).mappings().all()

    sighting_rows = audit.attach_reviews(db, read_rows(sightings_table, sightings.SELECT))
    events = [_build_event(row, "sighting", SightingItem(**row)) for row in sighting_rows]
    events += [_build_event(row, "camera", CameraChange(**row)) for row in read_rows(camera_changes, _SELECT_CHANGES)]
    feed_rows = read_rows(feed, _SELECT_FEED)
    items = _read_referenced_items(db, {row["reference"] for row in feed_rows} - {None})
    for row in feed_rows:
        if data := Erasure(**row["data"]) if row["data"] else items.get(row["reference"]):
            events.append(_build_event(row, row["type"], data))
        else:  # erased between the two reads, so a later row of the feed may now be within `limit`
            latest_number = min(latest_number, row["number"])
    events = sorted((event for event in events if int(event.id) <= latest_number), key=lambda event: int(event.id))
    return events[:limit], int(events[limit - 1].id) if len(events) >= limit else latest_number


def _is_in_galleries(table: sa.Table, gallery_names: Collection[str] | None) -> sa.ColumnElement[bool]:
    if gallery_names is None:
        return sa.true()
    if table is feed:
        return feed.c.gallery.in_(gallery_names)
    named = galleries.alias()
    return table.c.gallery_id.in_(sa.select(named.c.id).where(named.c.name.in_(gallery_names)))


def _read_referenced_items(db: sa.Connection, references: Collection[str]) -> dict[str, SightingItem | JobItem]:
    if not references:
        return {}
    rows = db.execute(sightings.SELECT.where(sightings_table.c.search_id.in_(references))).mappings().all()
    job_items = {job["id"]: JobItem(**job) for job in jobs.find_jobs(db, references)}
    return job_items | {row["search_id"]: SightingItem(**row) for row in audit.attach_reviews(db, rows)}


def _build_event(row: Any, event_type: Any, data: SightingItem | Erasure | JobItem | CameraChange) -> FeedEvent:
    return FeedEvent(id=str(row["number"]), type=event_type, timestamp=row["created_at"], data=data)


def create_webhook(db: sa.Connection, webhook: NewWebhook, key: Key) -> dict[str, Any]:
    """Stores `webhook`, which receives only later events. Returns its fields, including the secret."""
    webhook_id, gallery_names = generate_id(), webhook.galleries or key.galleries
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    columns = {
        "key": key.name,
        "galleries": gallery_names,
        "origin": get_origin(webhook.url),
        "created_at": time.time(),
    }
    encrypted = {"url": get_keyring(db).encrypt_text(webhook.url), "secret": get_keyring(db).encrypt_text(secret)}
    db.execute(webhooks.insert().values(**columns, **encrypted, id=webhook_id, delivered=get_latest_number(db)))
    audit.record_events(
        db, [audit.Event("create_webhook", key.name, details={"webhook": webhook_id, "galleries": gallery_names})]
    )
    return columns | {"webhook_id": webhook_id, "secret": secret, "failure": None}


def list_webhooks(db: sa.Connection, key: Key, after: str = "") -> list[dict[str, Any]]:
    """Returns the webhooks whose galleries are all accessible to `key`."""
    rows = db.execute(_SELECT.where(webhooks.c.id > after)).mappings()
    return [
        _decrypt_row(db, row)
        for row in rows
        if key.galleries is None or (row["galleries"] is not None and all(map(key.can_access, row["galleries"])))
    ]


def remove_webhook(db: sa.Connection, webhook_id: str, key: Key) -> None:
    if all(webhook["webhook_id"] != webhook_id for webhook in list_webhooks(db, key)):
        raise NotFound("webhook", "GET /webhooks lists them.")
    db.execute(webhooks.delete().where(webhooks.c.id == webhook_id))
    audit.record_events(db, [audit.Event("remove_webhook", key.name, details={"removed": webhook_id})])


def list_active_webhooks(db: sa.Connection, webhook_id: str | None = None) -> list[dict[str, Any]]:
    """Returns the enabled webhooks whose keys are valid, or only `webhook_id` if it is given."""
    query = _SELECT.where(~_IS_REVOKED, webhooks.c.disabled_at.is_(None))
    rows = db.execute(query.where(webhooks.c.id == webhook_id) if webhook_id else query).mappings()
    return [webhook for row in rows if (webhook := _decrypt_row(db, row))["url"]]


def _decrypt_row(db: sa.Connection, row: sa.RowMapping) -> dict[str, Any]:
    """Returns `row` with its `url` and `secret` in plaintext. If that fails they are None, and `failure` says so."""
    webhook = {**row, **{column: get_keyring(db).decrypt_text(row[column]) for column in ("url", "secret")}}
    if webhook["url"] is None:
        webhook["failure"] = (
            "Its URL and secret cannot be decrypted. Remove it and add it again, or set GAITDEF_ENCRYPTION_KEY_FILE "
            "to the original key."
        )
    return webhook


def update_webhook(db: sa.Connection, webhook_id: str, **columns: object) -> None:
    db.execute(webhooks.update().where(webhooks.c.id == webhook_id).values(columns))

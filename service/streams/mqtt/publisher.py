"""Sends the feed to the broker, in order and at least once, and keeps its retained messages equal to the database.

Retained messages are derived from the rows, not from events, so an erasure, a merge, a review and a restore all reach
them in the same way. One that names a person expires unless it is refreshed, so it cannot outlast the service.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from operator import not_
from typing import Any

import sqlalchemy as sa
from tenacity import Retrying, retry_if_result, wait_exponential

from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.database import insert_if_absent
from gaitdef.model.concurrency import Cancelled
from gaitdef.service import metrics
from gaitdef.service.pipeline.service import Service
from gaitdef.service.schemas.streams import FeedEvent, SightingItem
from gaitdef.service.settings import MqttBroker
from gaitdef.service.storage import cameras, sightings
from gaitdef.service.storage.counters import get_latest_number
from gaitdef.service.storage.events import list_events_after
from gaitdef.service.storage.schema import mqtt_cursor
from gaitdef.service.streams.background import retry_while_unavailable, sleep_or_cancel
from gaitdef.service.streams.mqtt.connection import BrokerConnection, BrokerError, Message
from gaitdef.service.streams.mqtt.topics import Topics

_BATCH_SIZE = 20  # events
_MAX_BACKOFF_SECONDS = 8
_NAME_EXPIRY_SECONDS, _REFRESH_SECONDS = 60, 30  # of a retained message that names a person
_MAX_TRIGGER_AGE_SECONDS = 30  # so that the backlog after an outage sets off no automation
_SIGHTING_FIELDS = {"subject", "name", "gallery", "camera", "at", "direction", "verdict", "search_id"}
log = logging.getLogger("gaitdef")


class MqttPublisher:
    def __init__(
        self, service: Service, broker: MqttBroker, lease: str, process_id: str, stop: threading.Event
    ) -> None:
        self._database, self._retention_seconds = service.database, service.settings.sighting_days * 86_400
        self._broker, self._topics = broker, Topics(broker)
        self._lease, self._process_id, self._stop = lease, process_id, stop
        self._cursor = self._saved_cursor = 0  # the number of the latest event that the broker has acknowledged
        self._failure: str | None = None  # the latest that was logged
        self._payloads: dict[str, str] = {}  # of the retained messages that this connection has published, by topic
        self._version: object = None  # of the rows from which `_payloads` was derived
        self._refresh_at = 0.0

    def run(self) -> None:
        """Reconnects until `stop` is set or another process takes the lease, and then raises `Cancelled`."""
        self._cursor = self._saved_cursor = retry_while_unavailable(self._load_cursor, self._stop)
        sleep, backoff = partial(sleep_or_cancel, self._stop), wait_exponential(max=_MAX_BACKOFF_SECONDS)
        while Retrying(sleep=sleep, wait=backoff, retry=retry_if_result(not_))(self._run_connection):
            sleep(1)

    def _run_connection(self) -> bool:
        """Returns when the connection fails, with whether it had worked."""
        had_worked, will = False, Message(self._topics.availability, "offline", is_retained=True)
        self._payloads, self._refresh_at = {}, 0
        try:
            self._require_lease()
            # Every replica has the same client id, so a dead one's will cannot follow its successor's "online".
            with closing(BrokerConnection(self._broker, self._topics.node_id, will)) as connection:
                for topic_filter in self._topics.list_retained_filters():
                    connection.subscribe(topic_filter)
                self._publish_retained(connection)
                connection.publish([will._replace(payload="online")])
                self._publish_events(connection)
                log.info("Publishing to the MQTT broker at %s:%d.", self._broker.host, self._broker.port)
                metrics.mqtt_connected.set(1)
                had_worked, self._failure = True, None
                while True:
                    self._require_lease()
                    self._publish_retained(connection)
                    if not self._publish_events(connection):
                        connection.poll()
        except (BrokerError, GalleryError) as error:
            if str(error) != self._failure:
                log.warning("Nothing is published to GAITDEF_MQTT_URL, which will be tried again. %s", error)
            self._failure = str(error)
        finally:
            metrics.mqtt_connected.set(0)
        return had_worked

    def _publish_retained(self, connection: BrokerConnection) -> None:
        """Publishes the retained messages that have changed or will soon expire, and deletes those of no camera."""
        is_refresh_due = (now := time.monotonic()) >= self._refresh_at
        with self._database.read() as db:
            rows = cameras.list_cameras(db, self._broker.galleries)
            version = (get_latest_number(db), catalog.list_states(db), [(row["id"], row["state"]) for row in rows])
            if version == self._version and not is_refresh_due and not connection.retained_topics:
                return
            messages = [message for row in rows for message in self._describe_camera(db, row)]
        payloads = {message.topic: message.payload for message in messages}
        # Discovery topics go first, so that Home Assistant has removed an entity before its state is deleted.
        stale_topics = sorted(
            (self._payloads.keys() | connection.retained_topics) - payloads.keys(),
            key=lambda topic: not topic.endswith("/config"),
        )
        connection.retained_topics.clear()
        updates = [
            message
            for message in messages
            if message.payload != self._payloads.get(message.topic) or (is_refresh_due and message.expiry_seconds)
        ]
        connection.publish([*(Message(topic, "", is_retained=True) for topic in stale_topics), *updates])
        expiry_times = [now + message.expiry_seconds for message in updates if message.expiry_seconds]
        self._refresh_at = min([now + _REFRESH_SECONDS if is_refresh_due else self._refresh_at, *expiry_times])
        self._payloads, self._version = payloads, version

    def _describe_camera(self, db: sa.Connection, camera: dict[str, Any]) -> Iterator[Message]:
        """Yields the retained messages of `camera`."""
        name = camera["name"]
        for topic, payload in self._topics.build_discovery_payloads(name).items():
            yield Message(topic, payload, is_retained=True)
        yield Message(self._topics.get_camera_topic(name, "state"), camera["state"], is_retained=True)
        topic = self._topics.get_camera_topic(name, "last_sighting")
        row = sightings.find_latest(db, camera=name, gallery_id=camera["gallery_id"])
        if row and (seconds := self._get_seconds_left(row["created_at"])) > 0:
            payload = SightingItem.model_validate(row).model_dump_json(include=_SIGHTING_FIELDS)
            yield Message(topic, payload, is_retained=True, expiry_seconds=min(seconds, _NAME_EXPIRY_SECONDS))
        else:
            yield Message(topic, "{}", is_retained=True)  # Home Assistant keeps its state on an empty payload

    def _publish_events(self, connection: BrokerConnection) -> bool:
        """Publishes the next batch of the feed. Returns whether it held any event."""
        with self._database.read() as db:
            events, cursor = list_events_after(db, self._cursor, self._broker.galleries, _BATCH_SIZE)
        connection.publish(message for event in events for message in self._describe_event(event))
        self._cursor = cursor
        if cursor != self._saved_cursor:
            with suppress(GalleryError):  # on a full disk, an erasure must still be published
                with self._database.write() as db:
                    db.execute(mqtt_cursor.update().where(mqtt_cursor.c.delivered < cursor).values(delivered=cursor))
                self._saved_cursor = cursor
        return bool(events)

    def _describe_event(self, event: FeedEvent) -> Iterator[Message]:
        sighting = event.data if isinstance(event.data, SightingItem) else None
        expiry_seconds = max(self._get_seconds_left(event.timestamp.timestamp()), 1) if sighting else None
        yield Message(self._topics.events, event.model_dump_json(), expiry_seconds=expiry_seconds)
        if event.type == "sighting" and sighting and sighting.camera and sighting.at and sighting.verdict != "rejected":
            ended_at = sighting.at.timestamp() + sighting.end - sighting.start
            if (seconds_left := math.floor(ended_at + _MAX_TRIGGER_AGE_SECONDS - time.time())) > 0:
                topic = self._topics.get_camera_topic(sighting.camera, "sighting")
                yield Message(topic, sighting.model_dump_json(include=_SIGHTING_FIELDS), expiry_seconds=seconds_left)

    def _get_seconds_left(self, created_at: float) -> int:
        """The whole seconds until a sighting that was stored at `created_at` is erased, within MQTT's 32 bits."""
        return min(math.floor(created_at + self._retention_seconds - time.time()), 2**31 - 1)

    def _load_cursor(self) -> int:
        """A database that has no cursor gets one at the present, so earlier events are never published."""
        with self._database.write(essential=True) as db:
            db.execute(insert_if_absent(db, mqtt_cursor).values(id=1, delivered=get_latest_number(db)))
            return int(db.execute(sa.select(mqtt_cursor.c.delivered)).scalar_one())

    def _require_lease(self) -> None:
        """Raises `Cancelled` if `stop` is set, or if another process took the lease while this one was suspended."""
        sleep_or_cancel(self._stop, 0)
        with self._database.read() as db:
            if cameras.get_lease_holders(db).get(self._lease, self._process_id) != self._process_id:
                raise Cancelled

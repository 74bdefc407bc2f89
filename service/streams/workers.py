"""Once a second, synchronises this process's camera, webhook, MQTT and job workers with the database."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import sqlalchemy as sa

from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage.schema import generate_id
from gaitdef.model.concurrency import Cancelled
from gaitdef.service import metrics
from gaitdef.service.pipeline.galleries import run_periodically
from gaitdef.service.pipeline.service import Service
from gaitdef.service.settings import MqttBroker
from gaitdef.service.storage import cameras
from gaitdef.service.storage.cameras import LEASE_SECONDS, get_lease_holders, renew_leases
from gaitdef.service.storage.events import list_active_webhooks
from gaitdef.service.storage.jobs import cancel_revoked, list_revoked, list_unfinished
from gaitdef.service.storage.schema import audit, camera_changes, feed, jobs, sightings
from gaitdef.service.storage.sightings import erase_sightings
from gaitdef.service.streams.recordings import Recordings
from gaitdef.service.vocabulary import CameraState

if TYPE_CHECKING:
    from gaitdef.service.streams.job_queue import JobQueue

_TIME_COLUMNS = (sightings.c.created_at, camera_changes.c.created_at, feed.c.created_at, jobs.c.finished_at)
_BATCH_SIZE = 1000  # audit rows in each transaction

WorkerTask = Callable[[threading.Event], None]  # it runs until the event is set
_INTERVAL_SECONDS = 1.0
_QUEUE_TIMEOUT_SECONDS = 30
_PROCESS_LEASE_PREFIX, _MQTT_LEASE = "process:", "mqtt"
log = logging.getLogger("gaitdef")


def erase_expired_records(service: Service) -> None:
    """Deletes the expired rows, and redacts the audit rows of expired sightings."""
    cutoff = time.time() - service.settings.sighting_days * 86_400
    expired_searches = sa.select(audit.c.search_id).where(audit.c.sighted_at < cutoff).limit(_BATCH_SIZE)
    with service.database.read() as db:
        search_ids = db.scalars(expired_searches).all()
        columns = [column for column in _TIME_COLUMNS if db.scalar(sa.select(sa.exists().where(column < cutoff)))]
    if columns or search_ids:
        with service.galleries.begin_erasure() as db:
            erase_sightings(db, search_ids)
            for column in columns:
                db.execute(column.table.delete().where(column < cutoff))


class _Worker(NamedTuple):
    thread: threading.Thread
    stop: threading.Event


class Workers:
    """FFmpeg, the queue and the HTTP and MQTT clients are slow to load, so each is imported when it is first needed."""

    def __init__(self, service: Service) -> None:
        self._service, self._process_id, self._stop = service, generate_id(), threading.Event()
        self._workers: dict[str, _Worker] = {}
        self._queue: JobQueue | None = None
        self._queue_pending_since: float | None = None  # the start of the first attempt since the last success
        self._held_leases: set[str] = set()
        # Leases are renewed on a thread of their own, so that a slow queue or erasure cannot make cameras' expire.
        self._threads = [
            threading.Thread(
                target=run_periodically, args=(task, self._stop, _INTERVAL_SECONDS), name="duties", daemon=True
            )
            for task in (self._synchronize_workers, self._dispatch_jobs, partial(erase_expired_records, service))
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_job_queue_failing(self) -> bool:
        """Whether there are unfinished jobs, and the queue has failed or blocked for `_QUEUE_TIMEOUT_SECONDS`."""
        pending_since = self._queue_pending_since
        return pending_since is not None and time.monotonic() - pending_since > _QUEUE_TIMEOUT_SECONDS

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(_QUEUE_TIMEOUT_SECONDS)  # DBOS retries for as long as its database is unreachable
        for worker in self._workers.values():
            worker.stop.set()
        if self._queue:
            self._queue.close()
        for worker in self._workers.values():
            worker.thread.join()
        if self._held_leases:
            with suppress(GalleryError), self._service.database.write() as db:
                renew_leases(db, self._process_id, [])  # so that another process need not wait for them to expire

    def _synchronize_workers(self) -> None:
        with self._service.database.read() as db:
            camera_rows, webhook_rows, has_jobs = (
                cameras.list_cameras(db),
                list_active_webhooks(db),
                bool(list_unfinished(db)),
            )
            holders = get_lease_holders(db)
        _update_camera_metrics(camera_rows)
        camera_tasks: dict[str, WorkerTask] = {
            cameras.get_lease_name(row["id"]): partial(self._run_camera, row) for row in camera_rows if row["url"]
        }
        delivery_tasks: dict[str, WorkerTask] = {
            f"webhook:{row['cursor']}": partial(self._run_webhook, row["cursor"]) for row in webhook_rows
        }
        if broker := self._service.settings.mqtt_broker:
            delivery_tasks[_MQTT_LEASE] = partial(self._run_mqtt_publisher, broker)
        requested_leases = [*self._select_leases(camera_tasks, holders), *self._select_leases(delivery_tasks, holders)]
        if camera_tasks or delivery_tasks or has_jobs:
            requested_leases.append(_PROCESS_LEASE_PREFIX + self._process_id)
        if requested_leases or self._held_leases:  # a service that has none of these never writes
            with self._service.database.write() as db:
                self._held_leases = renew_leases(db, self._process_id, requested_leases)
        for lease, worker in list(self._workers.items()):
            if lease not in self._held_leases:
                worker.stop.set()
            if not worker.thread.is_alive():
                del self._workers[lease]
        for lease, task in (camera_tasks | delivery_tasks).items():
            if lease in self._held_leases and lease not in self._workers:
                self._workers[lease] = _start_worker(task)

    def _select_leases(self, lease_names: Collection[str], holders: Mapping[str, str]) -> list[str]:
        """This process's even share of `lease_names`: first the leases that it holds, and then unheld ones."""
        processes = {self._process_id, *holders.values()}
        own_leases = [lease for lease in lease_names if holders.get(lease) == self._process_id]
        return [*own_leases, *(lease for lease in lease_names if lease not in holders)][
            : math.ceil(len(lease_names) / len(processes))
        ]

    def _run_camera(self, camera: dict[str, Any], stop: threading.Event) -> None:
        from gaitdef.service.streams.camera_worker import CameraWorker

        CameraWorker(self._service, camera, self._process_id, stop).run()

    def _run_webhook(self, webhook_id: str, stop: threading.Event) -> None:
        from gaitdef.service.streams.delivery import WebhookSender

        WebhookSender(self._service, webhook_id, stop).run()

    def _run_mqtt_publisher(self, broker: MqttBroker, stop: threading.Event) -> None:
        from gaitdef.service.streams.mqtt.publisher import MqttPublisher

        MqttPublisher(self._service, broker, _MQTT_LEASE, self._process_id, stop).run()

    def _dispatch_jobs(self) -> None:
        recordings = Recordings(self._service.settings)
        with self._service.database.read() as db:
            has_revoked_jobs = bool(list_revoked(db))
        if has_revoked_jobs:
            with self._service.database.write(essential=True) as db:
                cancelled_ids = cancel_revoked(db)
            for job_id in cancelled_ids:
                recordings.delete(job_id)
        with self._service.database.read() as db:
            unfinished, live_process_ids = list_unfinished(db), set(get_lease_holders(db).values())
        metrics.unfinished_jobs.set(len(unfinished))
        recordings.delete_abandoned(unfinished)
        if unfinished and self._process_id in live_process_ids:
            from gaitdef.service.streams.job_queue import JobQueue

            self._queue_pending_since = self._queue_pending_since or time.monotonic()
            self._queue = self._queue or JobQueue(self._service, self._process_id)
            self._queue.synchronize(live_process_ids)
        self._queue_pending_since = None


def _start_worker(task: WorkerTask) -> _Worker:
    stop = threading.Event()

    def run() -> None:
        try:
            with suppress(Cancelled):
                task(stop)
        except Exception:
            log.exception("A camera, a webhook or the MQTT publisher failed, and will start again.")
            stop.wait(LEASE_SECONDS)

    (thread := threading.Thread(target=run, name="duty", daemon=True)).start()
    return _Worker(thread, stop)


def _update_camera_metrics(camera_rows: list[dict[str, Any]]) -> None:
    for state in get_args(CameraState):
        metrics.cameras.labels(state).set(sum(row["state"] == state for row in camera_rows))
    metrics.camera_lag.set(max((row["lag"] for row in camera_rows), default=0))

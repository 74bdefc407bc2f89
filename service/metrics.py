"""Prometheus metrics. No label holds a subject, a gallery or anything else that a caller chose.

With several workers, each writes to files in PROMETHEUS_MULTIPROC_DIR and a scrape of any one adds them up.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from gaitdef.service.storage.audit import SEARCHES, Event

_REGISTRY = CollectorRegistry()
_DURATION_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

requests = Counter("gaitdef_requests", "Requests answered.", ["route", "status"], registry=_REGISTRY)
request_seconds = Histogram(
    "gaitdef_request_seconds", "Time to answer.", ["route"], buckets=_DURATION_BUCKETS, registry=_REGISTRY
)
stage_seconds = Histogram(
    "gaitdef_stage_seconds", "A walk's time by stage.", ["stage"], buckets=_DURATION_BUCKETS, registry=_REGISTRY
)
batch_walks = Histogram(
    "gaitdef_batch_walks", "Walks that shared a forward pass.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=_REGISTRY
)
pending_walks = Gauge(
    "gaitdef_pending_walks", "Walks admitted and not yet answered.", multiprocess_mode="livesum", registry=_REGISTRY
)
indexed_walks = Gauge(
    "gaitdef_indexed_walks",
    "Walks that can be searched, in all galleries.",
    multiprocess_mode="livemax",
    registry=_REGISTRY,
)
galleries_reembedding = Gauge(
    "gaitdef_galleries_reembedding",
    "Galleries waiting for a new model.",
    multiprocess_mode="livemax",
    registry=_REGISTRY,
)
tracks = Counter("gaitdef_tracks", "People seen by cameras and jobs.", ["origin", "outcome"], registry=_REGISTRY)
jobs = Counter("gaitdef_jobs", "Jobs that ended.", ["state"], registry=_REGISTRY)
unfinished_jobs = Gauge(
    "gaitdef_unfinished_jobs", "Jobs that are queued or running.", multiprocess_mode="livemax", registry=_REGISTRY
)
cameras = Gauge("gaitdef_cameras", "Cameras by state.", ["state"], multiprocess_mode="livemax", registry=_REGISTRY)
camera_lag = Gauge(
    "gaitdef_camera_lag_seconds",
    "The lag of the camera that is most behind.",
    multiprocess_mode="livemax",
    registry=_REGISTRY,
)
shed_frames = Counter("gaitdef_shed_frames", "Cameras' frames that were skipped to keep up.", registry=_REGISTRY)
webhook_attempts = Counter("gaitdef_webhook_attempts", "Attempts to deliver an event.", ["outcome"], registry=_REGISTRY)
mqtt_connected = Gauge(
    "gaitdef_mqtt_connected", "1 while this server publishes to MQTT.", multiprocess_mode="livemax", registry=_REGISTRY
)
_decisions = Counter("gaitdef_decisions", "Searches decided.", ["action", "decision", "reason"], registry=_REGISTRY)
_refusals = Counter("gaitdef_refusals", "Walks refused.", ["action", "code"], registry=_REGISTRY)


def count_events(events: Iterable[Event]) -> None:
    """Count decisions and refusals from audit events, so that the metrics always agree with the audit log."""
    for event in events:
        if event.outcome == "refused":
            _refusals.labels(event.action, event.details.get("code", "")).inc()
        elif event.action in SEARCHES:
            _decisions.labels(event.action, event.outcome, event.details.get("reason") or "").inc()


def render_metrics() -> bytes:
    metrics_directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    if not metrics_directory:
        return generate_latest(_REGISTRY)
    for pid in {int(file.stem.rpartition("_")[2]) for file in Path(metrics_directory).glob("gauge_live*.db")}:
        try:
            os.kill(pid, 0)
        except ProcessLookupError:  # the worker is dead, so drop its gauges
            with suppress(FileNotFoundError):
                multiprocess.mark_process_dead(pid)
    combined_registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(combined_registry)
    return generate_latest(combined_registry)

"""Checks of a host, from the device to a whole request. None of them changes what is stored."""

import asyncio
import io
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import numpy as np
import sqlalchemy as sa
import torch

from gaitdef.gallery.embedding import compute_distances
from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage.engines import get_sqlite_path, open_engine, translate_storage_errors
from gaitdef.model import synthetic
from gaitdef.model.embedder import Embedder
from gaitdef.model.errors import ModelError, VideoModelError
from gaitdef.model.features.field import rasterise_field
from gaitdef.model.features.registration import register_points
from gaitdef.model.kernels import run_in_thread
from gaitdef.model.network.model_file import load_model
from gaitdef.model.runtime.devices import choose_device, diagnose_gpu, get_device_name, has_nvidia_card
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.model.video.models import VideoModels
from gaitdef.service.pipeline.identify import identify_submission
from gaitdef.service.pipeline.scheduling import Stopwatch
from gaitdef.service.pipeline.service import Service
from gaitdef.service.pipeline.stages import Submission
from gaitdef.service.schemas.requests import IdentifyQuery
from gaitdef.service.settings import MqttBroker, Settings
from gaitdef.service.storage.keys import COMMAND_LINE, Key
from gaitdef.service.streams.mqtt.connection import BrokerConnection, BrokerError

_MIN_FREE_GB = 1
_TOLERANCE = 0.05  # of the embedding's size. bfloat16, the coarsest type that is used, stays within half of this
_FRAME_COUNT, _REQUEST_COUNT = 80, 7


class Finding(NamedTuple):
    check: str
    state: Literal["ok", "warn", "fail"]
    detail: str


def run_checks(settings: Settings) -> Iterator[Finding]:
    """Yields a `Finding` for each check. Stops early only if the model cannot be loaded."""
    yield _check_database(settings)
    yield _check_disk(settings)
    if broker := settings.mqtt_broker:
        yield _check_broker(broker)
    try:
        device = choose_device(settings.device)
        gpu_error = diagnose_gpu(0) if settings.device == "auto" and has_nvidia_card() else None
        yield Finding(
            "device", "warn" if gpu_error else "ok", f"Using {get_device_name(device)}. {gpu_error or ''}".strip()
        )
        embedder = run_in_thread(lambda: Embedder(settings.model, str(device)))
    except ModelError as error:
        yield Finding("model", "fail", str(error))
        return
    yield _check_video_models(settings)
    masks = convert_masks_to_walk(synthetic.render_walk(1, frames=_FRAME_COUNT)).masks
    yield run_in_thread(lambda: _check_embedding(settings, embedder, masks))
    with (
        tempfile.TemporaryDirectory(prefix="gaitdef-doctor-") as data_directory,
        closing(Service(Settings.model_construct(data_dir=Path(data_directory)), embedder)) as service,
    ):
        if service.calibration is None:
            yield Finding("calibration", "fail", "The model has none, so it names no one. Run `gaitdef calibrate`.")
        seconds = asyncio.run(_measure_request_seconds(service, masks))
    yield Finding("request", "ok", f"{1000 * seconds:.0f} ms to identify {_FRAME_COUNT} aligned masks, without HTTP.")


def _check_database(settings: Settings) -> Finding:
    try:
        if (path := get_sqlite_path(url := settings.database())) and not path.exists():
            return Finding("database", "ok", f"The first start will make {path}.")
        engine = open_engine(url, 1)
        with translate_storage_errors(), engine.connect() as db:
            tables = sa.inspect(db).get_table_names()
        engine.dispose()
    except (GalleryError, OSError) as error:
        return Finding("database", "fail", str(error))
    return Finding("database", "ok", f"{path or 'PostgreSQL'} answers, with {len(tables)} tables.")


def _check_disk(settings: Settings) -> Finding:
    try:
        tempfile.TemporaryFile(dir=settings.data_dir).close()
    except OSError as error:
        return Finding("disk", "fail", f"{settings.data_dir} cannot be written to: {error.strerror}.")
    free_gb = shutil.disk_usage(settings.data_dir).free / 1e9
    return Finding(
        "disk", "ok" if free_gb > _MIN_FREE_GB else "warn", f"{free_gb:.1f} GB is free in {settings.data_dir}."
    )


def _check_broker(broker: MqttBroker) -> Finding:
    try:
        BrokerConnection(broker, client_id="").close()  # the service's own id would disconnect it
    except BrokerError as error:
        return Finding("mqtt", "fail", f"{error} Check GAITDEF_MQTT_URL, and that the broker speaks MQTT 5.")
    detail = f"{broker.host}:{broker.port} accepts the connection."
    if broker.uses_tls or broker.host in ("localhost", "127.0.0.1", "::1"):
        return Finding("mqtt", "ok", detail)
    return Finding("mqtt", "warn", f"{detail} Names cross the network unencrypted: use mqtts:// if it is not private.")


def _check_video_models(settings: Settings) -> Finding:
    try:
        VideoModels(settings.video_models).load().detector(np.zeros((160, 160, 3), np.uint8))
    except VideoModelError as error:
        return Finding("video models", "warn", str(error))
    return Finding("video models", "ok", "They are there, and the detector runs.")


@torch.inference_mode()
def _check_embedding(settings: Settings, embedder: Embedder, masks: np.ndarray) -> Finding:
    """Compare the served path with the plain implementation, which runs on the CPU in float32."""
    walk, (net, info) = embedder.prepare(convert_masks_to_walk(masks).clip()), load_model(settings.model)
    points = torch.from_numpy(walk.points).float()
    field = rasterise_field(points[None, :-1], register_points(points[:-1], points[1:], info.registration)[None])
    reference = net(torch.from_numpy(walk.masks).float()[None, ..., None], field).numpy()
    served_embedding = embedder.embed([walk])[0, : net.shape.strips]
    error = float(compute_distances(served_embedding, reference)[0] / np.linalg.norm(reference, axis=-1).mean())
    detail = f"A synthetic walk's is within {error:.2%} of the reference, in {embedder.describe()['precision']}."
    if error < _TOLERANCE:
        return Finding("embedding", "ok", detail)
    return Finding("embedding", "fail", f"{detail} That is too far. Try another GAITDEF_DEVICE, and report it.")


async def _measure_request_seconds(service: Service, masks: np.ndarray) -> float:
    np.save(file := io.BytesIO(), masks)
    durations = []
    for _ in range(_REQUEST_COUNT):
        start_time = time.perf_counter()
        submission = Submission(Key(COMMAND_LINE, "admin"), [("", file.getvalue())], {}, Stopwatch(), lambda: None)
        await identify_submission(service, submission, IdentifyQuery.model_validate({}))
        durations.append(time.perf_counter() - start_time)
    return median(durations)

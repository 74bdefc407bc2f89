"""A real `gaitdef serve` on a free loopback port, for benchmarks and tests."""

import io
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import httpx
import numpy as np

from gaitdef.gallery.scoring.calibration import Calibration, Tail
from gaitdef.model import synthetic
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.model_file import compute_fingerprint, load_model, save_model
from gaitdef.model.network.presets import NetworkConfig, StreamConfig
from gaitdef.model.silhouette.reading import convert_masks_to_walk

GAITDEF = (sys.executable, "-m", "gaitdef.cli")


def wait_until[Value](condition: Callable[[], Value], timeout_seconds: float = 30) -> Value:
    """Poll `condition` and return its first true value. Raises `TimeoutError` after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition still returned {value!r} after {timeout_seconds:g} s.")
        time.sleep(0.02)
    return value


def build_environment(data_dir: Path, **settings: object) -> dict[str, str]:
    """This process's environment with no GAITDEF_ settings but these."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GAITDEF_")}
    overrides = {"data_dir": data_dir, **settings}
    return inherited | {f"GAITDEF_{name.upper()}": str(value) for name, value in overrides.items() if value is not None}


def _build_python_path() -> str:
    """A module path from which a server's command can import this package."""
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))


class Server:
    def __init__(self, data_dir: Path, workers: int = 1, command: Sequence[str] = GAITDEF, **settings: object) -> None:
        data_dir.mkdir(exist_ok=True)
        self.log, url_file = data_dir / "server.log", data_dir / "server.url"
        url_file.unlink(missing_ok=True)
        started = time.monotonic()
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port", "0", "--workers", str(workers)],
                env=build_environment(data_dir, **settings) | {"PYTHONPATH": _build_python_path()},
                cwd=data_dir,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.http = httpx.Client(timeout=120, trust_env=False)
        try:
            while not self._is_ready(url_file):
                if self.process.poll() is not None or time.monotonic() - started > 180:
                    raise RuntimeError(f"The server did not start:\n{self.log.read_text()}")
                time.sleep(0.05)
        except BaseException:  # Ctrl-C too, which does not reach a process in its own session
            self.kill()
            raise
        self.start_seconds = time.monotonic() - started
        key = settings.get("api_key") or (data_dir / "admin.key").read_text().strip()
        self.http.headers["Authorization"] = f"Bearer {key}"

    def _is_ready(self, url_file: Path) -> bool:
        with suppress(FileNotFoundError, httpx.TransportError):
            self.http.base_url = url_file.read_text().strip()
            return self.http.get("/readyz").is_success
        return False

    def items(self, path: str, **filters: object) -> list[dict[str, Any]]:
        items, query = [], {**filters, "limit": 1000}
        while True:
            page = self.http.get(path, params=query).raise_for_status().json()
            items += page["items"]
            if page["next"] is None:
                return items
            query["cursor"] = page["next"]

    def kill(self) -> None:
        """kill -9, workers included."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def resident_mb(self) -> float:
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)])) / 1024

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(90)
        except subprocess.TimeoutExpired:
            self.kill()
            raise


def build_synthetic_calibration(model: str, far: float, impostor_scale: float = 1) -> Calibration:
    """A calibration for a test model whose impostors lie about `far` from a walk with this `impostor_scale`."""
    return Calibration(
        model=model,
        people=25,
        walks_each=4,
        resolution=0.004,
        tail=Tail(reach=far / impostor_scale, scale=0.04),
        walk_power=0.3,
        search_rate=1.5,
        yardstick=impostor_scale,
        magnitude=1,
        own=0.4 * far / impostor_scale,
    )


def write_small_model(directory: Path) -> Path:
    """Write a narrow network with random weights, so that load tests do not wait for the real one."""
    _, shipped = load_model()
    stream = StreamConfig(stem_stride=2, widths=(8, 8), pools=((1, 2),), branches={"whole": ((1, 3, 3),)})
    network = NetworkConfig(silhouette=stream)
    path = directory / "small.safetensors"
    net, info = GaitDef(network), shipped.model_copy(update={"name": "random", "network": network})
    calibration = build_synthetic_calibration(compute_fingerprint(net, info), far=0.01).model_dump(mode="json")
    save_model(path, net, info.model_copy(update={"calibration": calibration}))
    return path


def serialize_array(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@cache
def generate_walk_npy(person: int, take: int = 0, frames: int = 60) -> bytes:
    """A synthetic walker's aligned masks."""
    return serialize_array(convert_masks_to_walk(synthetic.render_walk(person, frames=frames, take=take)).masks)

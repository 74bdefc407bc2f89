"""Fixtures for the gallery, service and command line. Every walk here is synthetic."""

import gc
import json
import logging
import subprocess
import sys
import threading
import zlib
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from starlette.testclient import TestClient

from gaitdef.gallery.scoring import score
from gaitdef.gallery.storage.database import Database
from gaitdef.model.embedder import Embedder, EmbeddingBatch
from gaitdef.model.video.models import VideoModels
from gaitdef.service.api.app import create_app
from gaitdef.service.settings import Settings
from harness.live import build_environment, build_synthetic_calibration, generate_walk_npy
from harness.postgres import INITDB, Postgres
from harness.scenes import STUB_NETWORKS

KEY = "the-admin-key-of-these-tests"
# These run first, so that no worker is still on a slow file when the others have finished.
SLOWEST_PATHS = ("service/console/", "test_processes.py", "test_replicas.py", "test_commands.py", "service/streams/")
# Otherwise DBOS adds a handler for standard error, which a `CliRunner` closes, and its next launch fails to flush it.
logging.getLogger("dbos").addHandler(logging.NullHandler())


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [path not in item.nodeid for path in SLOWEST_PATHS])
    gc.freeze()  # so that collections during the tests skip the libraries' objects


class PerturbedWalk:
    def __init__(self, masks):
        self.masks = masks

    def __len__(self):
        return len(self.masks)


class StandIn:
    """Embeds in no time: the same masks give the same point, and any others lie about as far as a stranger."""

    frame_budget, device = 1000, "cpu"

    def __init__(self, fingerprint="stand-in", shape=(4, 48)):
        self.fingerprint, self.shape = fingerprint, shape
        self.spread = 1  # of perturbed walks, which shows how far apart strangers lie
        usual = score.build_reference(
            self._shift_perturbed(np.zeros((3, *shape), np.float32), [1, 2]), np.ones(1), None, 60
        )
        calibration = build_synthetic_calibration(fingerprint, (2 * shape[1]) ** 0.5, usual.impostor_scale)
        self.calibration = calibration.model_dump()
        self.magnitude = 1
        self.running = threading.Event()  # clear it to hold up inference
        self.running.set()
        self.batches = []

    def describe(self):
        return {"fingerprint": self.fingerprint}

    def warm_up(self):
        pass

    def prepare(self, clip):
        return clip.masks

    def perturb_walk(self, walk):
        return [PerturbedWalk(walk), PerturbedWalk(walk)]

    def measure(self, walks):
        perturbed_indices = [index for index, walk in enumerate(walks) if isinstance(walk, PerturbedWalk)]
        self.batches.append(len(walks) - len(perturbed_indices))
        assert self.running.wait(30)
        embeddings = self.embed([walk.masks if isinstance(walk, PerturbedWalk) else walk for walk in walks])
        return EmbeddingBatch(
            self._shift_perturbed(embeddings, perturbed_indices), np.full(len(walks), self.magnitude, np.float32)
        )

    def _shift_perturbed(self, embeddings, perturbed_indices):
        embeddings[perturbed_indices] += self.spread
        return embeddings

    def embed(self, walks):
        seeds = [zlib.crc32(self.fingerprint.encode() + masks.tobytes()) for masks in walks]
        return np.stack([np.random.default_rng(seed).standard_normal(self.shape, np.float32) for seed in seeds])


class Api(TestClient):
    def enrol(self, subject, person, take=0, gallery="default", **fields):
        path = f"/galleries/{gallery}/subjects/{subject}/walks"
        return self.post(path, files={"walk": ("walk.npy", generate_walk_npy(person, take))}, data=fields)

    def identify(self, person, take=0, **query):
        return self.post("/identify", content=generate_walk_npy(person, take), params=query)

    def key(self, name, role, galleries=None):
        """The headers of a new key."""
        reply = self.post("/keys", json={"name": name, "role": role, "galleries": galleries})
        return {"Authorization": f"Bearer {reply.json()['key']}"}

    def items(self, path, **query):
        return self.get(path, params=query).raise_for_status().json()["items"]

    @property
    def service(self):
        return self.app_state["service"]


@pytest.fixture(scope="session")
def shipped_embedder():
    return Embedder(device="cpu")


@pytest.fixture
def stub_video_models(monkeypatch):
    """Has video routes find the walkers of `harness.scenes`, with stand-ins for the detector and the segmenter."""
    monkeypatch.setattr(VideoModels, "load", lambda _: STUB_NETWORKS)


@pytest.fixture
def stub_embedder_class():
    return StandIn


@pytest.fixture
def start_service(tmp_path, stub_embedder_class):
    """Starts a service on this test's data directory. Several may run at once, as workers do."""

    def start_service(embedder=None, **settings):
        app = create_app(
            Settings(**{"data_dir": tmp_path, "api_key": KEY, **settings}), embedder or stub_embedder_class()
        )
        running = stack.enter_context(ExitStack())
        api = running.enter_context(Api(app, headers={"Authorization": f"Bearer {KEY}"}))
        api.stop = running.close
        return api

    with ExitStack() as stack:
        yield start_service


@pytest.fixture
def api(start_service):
    return start_service()


@pytest.fixture
def route_commands_to(monkeypatch, tmp_path):
    """Has the commands and `Client` talk to one of this test's services."""

    def use(api):
        monkeypatch.setenv("GAITDEF_API_KEY", KEY)
        monkeypatch.setenv("GAITDEF_DATA_DIR", str(tmp_path))
        monkeypatch.setattr(httpx, "Client", lambda **_: api)

    return use


@pytest.fixture
def database(tmp_path):
    with closing(Database(f"sqlite:///{tmp_path}/gaitdef.db")) as database:
        yield database


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    own = tmp_path_factory.mktemp("own")
    settings = build_environment(own / "data", database_url=f"sqlite:///{own}/real.db")
    command = [sys.executable, "-m", "harness.stub_command", "demo", "--no-browser", "--json"]
    with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, text=True) as process:
        try:
            *steps, ready = (json.loads(process.stdout.readline()) for _ in range(5))
            url, key = ready["console"].split("/#key=")
            with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, trust_env=False) as http:
                yield SimpleNamespace(steps=steps, url=url, key=key, http=http, samples=Path(ready["samples"]))
        finally:
            process.terminate()
    assert process.returncode == 0
    assert not Path(ready["samples"]).exists() and not list(own.iterdir())


@pytest.fixture(scope="session")
def postgres():
    if INITDB is None:
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in Settings.model_fields:
        monkeypatch.delenv(f"GAITDEF_{name.upper()}", raising=False)

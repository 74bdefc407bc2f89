"""How many threads the service runs. An idle thread that has run tensor code slows the network: see
`kernels.run_in_thread`.
"""

import os
import sys
import threading

import pytest
from starlette.testclient import TestClient

from gaitdef.model import embedder, picture
from gaitdef.service.api import server
from gaitdef.service.api.app import create_app
from gaitdef.service.settings import Settings
from harness.live import generate_walk_npy, write_small_model


def test_loading_the_model_and_drawing_a_walk_leak_no_thread(tmp_path, monkeypatch):
    threads = []

    def record_thread(function):
        return lambda *arguments: threads.append(threading.current_thread()) or function(*arguments)

    monkeypatch.setattr(embedder, "load_model", record_thread(embedder.load_model))
    monkeypatch.setattr(picture, "compute_displacements", record_thread(picture.compute_displacements))
    key = "the-admin-key-of-this-test"
    app = create_app(Settings(data_dir=tmp_path, api_key=key, model=write_small_model(tmp_path), device="cpu"))
    with TestClient(app, headers={"Authorization": f"Bearer {key}"}) as api:
        api.post("/inspect", content=generate_walk_npy(1)).raise_for_status()
        assert [thread.is_alive() for thread in threads] == [False, False]


@pytest.mark.parametrize(("affinity", "quota", "workers", "threads"), [(4, 64, 2, 2), (64, 3, 1, 3), (2, 8, 4, 1)])
def test_the_thread_count_respects_cpu_affinity_and_cgroup_quota(
    tmp_path, monkeypatch, affinity, quota, workers, threads
):
    (tmp_path / "cpu.max").write_text(f"{quota}00000 100000")
    limits, original_open, original_exists = {"/sys/fs/cgroup/cpu.max": tmp_path / "cpu.max"}, open, os.path.exists
    monkeypatch.setattr(
        "builtins.open",
        lambda path, *arguments, **options: original_open(limits.get(path, path), *arguments, **options),
    )
    monkeypatch.setattr(os.path, "exists", lambda path: path in limits or original_exists(path))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)))
    monkeypatch.setattr(os, "environ", {"GAITDEF_DATA_DIR": str(tmp_path)})
    monkeypatch.setattr("uvicorn.Config", lambda *_, **__: sys.exit())  # the pools are sized by now
    with pytest.raises(SystemExit):
        server.run_server("127.0.0.1", 0, workers)
    assert os.environ["OMP_NUM_THREADS"] == str(threads)

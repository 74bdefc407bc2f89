"""Real server processes, with a small model and synthetic walks."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import kills
from harness.live import GAITDEF, Server, build_environment, generate_walk_npy, wait_until, write_small_model


def test_killing_two_workers_loses_no_acknowledged_write_and_undoes_no_erasure():
    result = kills.measure_kills(kills=1, workers=2)
    assert result["enrol"] > 0
    assert {fault: result[fault] for fault in kills.FAULTS} == dict.fromkeys(kills.FAULTS, 0)


def test_shutdown_finishes_a_request_in_progress_and_the_log_names_no_one(tmp_path):
    walk, upload_started = generate_walk_npy(1), threading.Event()

    def stream_slowly():
        yield walk[:1000]
        upload_started.set()
        assert wait_until(lambda: "Shutting down" in server.log.read_text())
        yield walk[1000:]

    with Server(tmp_path, model=write_small_model(tmp_path)) as server, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.http.post, "/galleries/default/subjects/ada-0042/walks", content=stream_slowly())
        upload_started.wait()
        server.http.get("/model")  # by its answer, the earlier request has been accepted
        server.process.terminate()
        assert reply.result().status_code == 201
        server.process.wait(30)
    assert "shutdown complete" in server.log.read_text()
    assert "ada-0042" not in server.log.read_text()


@pytest.mark.parametrize(
    ("failing_code", "expected_message"),
    [("raise RuntimeError('no driver')", "no driver"), ("import os; os.kill(os.getpid(), 9)", "keep dying")],
)
def test_workers_that_cannot_start_stop_the_service(tmp_path, failing_code, expected_message):
    (tmp_path / "torch.py").write_text(failing_code)  # only workers load it, and they find this one first
    command = [*GAITDEF, "serve", "--port", "0", "--workers", "2"]
    process = subprocess.run(
        ["timeout", "45", *command], env=build_environment(tmp_path), cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert expected_message in process.stderr

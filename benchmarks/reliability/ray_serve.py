"""The sample Ray Serve configuration on a local Ray, with two CPU replicas, one killed with kill -9 under load.

The walks are synthetic and the model is a small one with random weights. A Ray replica listens on every interface,
whatever its settings, so all of this runs in a network namespace that has only loopback.

It fails if a write is lost, a log names a subject, or more than the killed replica's requests in flight fail.

python -m benchmarks.reliability.ray_serve
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import yaml

from harness.live import build_environment, generate_walk_npy, write_small_model
from harness.postgres import Postgres

UNSHARE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"])]
CLIENTS = 2
_BIN = Path(sys.executable).parent


@contextmanager
def start_cluster(directory: Path, database_url: str) -> Iterator[httpx.Client]:
    config = yaml.safe_load((Path(__file__).parents[2] / "docker/ray-serve.yaml").read_text())
    [application] = config["applications"]
    application["runtime_env"]["env_vars"] |= {"GAITDEF_DEVICE": "cpu", "GAITDEF_LOG_LEVEL": "debug"}
    application["deployments"][0]["ray_actor_options"] = {"num_cpus": 1}
    (directory / "serve.yaml").write_text(yaml.safe_dump(config))
    # Without this file Ray asks cloud metadata addresses where it is, even with usage statistics off.
    (directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    key = secrets.token_hex(16)
    env = build_environment(directory, database_url=database_url, api_key=key, model=write_small_model(directory)) | {
        "HOME": str(directory),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, makes loopback the node's address
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    base = f"start --head --block --num-cpus=2 --num-gpus=0 --temp-dir={directory} --no-monitor"
    flags = "--include-dashboard=false --disable-usage-stats --object-store-memory=100000000"
    ray = subprocess.Popen([_BIN / "ray", *f"{base} {flags}".split()], env=env, stdout=sys.stderr)
    try:
        command = [_BIN / "serve", "run", "--non-blocking", "--address=127.0.0.1:6379", directory / "serve.yaml"]
        subprocess.run(command, env=env, check=True, timeout=180, stdout=sys.stderr)
        headers = {"Authorization": f"Bearer {key}"}
        with httpx.Client(base_url="http://127.0.0.1:8000", headers=headers, timeout=60, trust_env=False) as http:
            yield http
    finally:
        ray.terminate()
        ray.wait()


def measure_failover(http: httpx.Client, logs: Path) -> dict[str, object]:
    stop, enrolled, failures = threading.Event(), [], []

    def get_replica_pids() -> set[int]:
        """The ids of the replica processes whose logs show that they have answered a readiness check."""
        with suppress(httpx.TransportError):
            http.get("/readyz")
        ready_logs = (file for file in logs.glob("worker-*.err") if '"route": "readiness"' in file.read_text())
        return {int(file.stem.rpartition("-")[2]) for file in ready_logs}

    def run_client(client: int) -> None:
        walk = generate_walk_npy(client)
        while not stop.wait(0.1):
            subject = f"secret-{secrets.token_hex(4)}"
            reply = http.post(f"/galleries/default/subjects/{subject}/walks", content=walk)
            if reply.is_success:
                enrolled.append(subject)
                reply = http.post("/verify", params={"subject": subject}, content=walk)
            if not reply.is_success:
                failures.append(reply.status_code)

    _wait_until(lambda: len(get_replica_pids()) == 2)
    with ThreadPoolExecutor(CLIENTS) as pool:
        futures = [pool.submit(run_client, client) for client in range(CLIENTS)]
        try:
            _wait_until(lambda: len(enrolled) >= 10)
            initial_pids = get_replica_pids()
            os.kill(max(initial_pids), signal.SIGKILL)
            killed_at, count_before = time.monotonic(), len(enrolled)
            _wait_until(lambda: get_replica_pids() > initial_pids)
            seconds = time.monotonic() - killed_at
        finally:
            stop.set()
    for client in futures:
        client.result()
    return {
        "enrolled": len(enrolled),
        "enrolled_after_the_kill": len(enrolled) - count_before,
        "seconds_to_replace": round(seconds, 1),
        "failures": failures,
        "lost": sum(not http.get(f"/galleries/default/subjects/{subject}").is_success for subject in enrolled),
        "without_a_key": http.get("/model", headers={"Authorization": ""}).status_code,
        "logs_naming_a_subject": [file.name for file in logs.rglob("*.*") if b"secret-" in file.read_bytes()],
    }


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("Ray's replicas did not answer")
        time.sleep(0.2)


if __name__ == "__main__":
    if sys.argv[1:] != ["--isolated"]:
        os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, "-m", __spec__.name, "--isolated"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with (
        tempfile.TemporaryDirectory() as directory,
        Postgres() as postgres,
        start_cluster(Path(directory), postgres.new_database()) as http,
    ):
        result = measure_failover(http, Path(directory, "session_latest/logs"))
    print(json.dumps(result))
    assert result["enrolled_after_the_kill"] > 0
    assert len(result["failures"]) <= CLIENTS and all(status >= 500 for status in result["failures"])
    assert (result["lost"], result["without_a_key"], result["logs_naming_a_subject"]) == (0, 401, [])

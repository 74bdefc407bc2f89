"""The order, cancellation and recovery of jobs. A stub replaces the search."""

import shutil
import socket
import socketserver
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import sqlalchemy as sa

from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.service.storage import jobs
from gaitdef.service.storage.schema import jobs as jobs_table
from gaitdef.service.streams import job_queue, workers
from harness.live import wait_until

CLIP = encode_rgb_video(np.zeros((25, 64, 64, 3), np.uint8))


@pytest.fixture
def runner(monkeypatch):
    """Records the ids of the jobs that start. Each job ends once `released` is set."""
    runner = SimpleNamespace(job_ids=[], released=threading.Event())

    def run_job(service, job_id, stop):
        runner.job_ids.append(job_id)
        wait_until(lambda: runner.released.is_set() or stop.is_set(), 60)
        with service.database.write() as db:
            jobs.end_job(db, job_id, None, "done")

    monkeypatch.setattr(job_queue, "run_job", run_job)
    return runner


def create_job(api, headers=None):
    return api.post("/jobs", content=CLIP, headers=headers).raise_for_status().json()["job_id"]


def get_job(api, job_id):
    return api.get(f"/jobs/{job_id}").json()


def execute_in_queue(directory, statement):
    with sa.create_engine(f"sqlite:///{directory}/queue.db", poolclass=sa.NullPool).begin() as db:
        result = db.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None


def test_keys_alternate_in_the_queue(runner, api, tmp_path):
    api.enrol("ada", 1)
    bulk_key = api.key("bulk", "identify")
    bulk_ids = [create_job(api, bulk_key) for _ in range(4)]
    wait_until(lambda: runner.job_ids)
    admin_ids = [create_job(api) for _ in range(2)]
    wait_until(lambda: execute_in_queue(tmp_path, "SELECT count(*) FROM workflow_status") == 6)
    runner.released.set()
    wait_until(lambda: len(runner.job_ids) == 6)
    assert runner.job_ids == [bulk_ids[0], admin_ids[0], bulk_ids[1], admin_ids[1], *bulk_ids[2:]]


def test_revoking_a_key_cancels_its_jobs_and_deletes_their_recordings(runner, api, tmp_path):
    api.enrol("ada", 1)
    bulk_key = api.key("bulk", "identify")
    bulk_ids, admin_id = [create_job(api, bulk_key) for _ in range(3)], create_job(api)
    wait_until(lambda: runner.job_ids)
    api.delete("/keys/bulk")
    wait_until(lambda: [path.name for path in (tmp_path / "recordings").iterdir()] == [admin_id], 10)
    for job_id in bulk_ids:
        job = get_job(api, job_id)
        assert (job["state"], job["error"]["code"]) == ("cancelled", "key_revoked")
    assert len(api.items("/audit", action="cancel_job")) == 3
    runner.released.set()
    wait_until(lambda: get_job(api, admin_id)["state"] == "done")


def test_one_key_cannot_fill_the_disk_with_recordings(runner, api, monkeypatch):
    api.enrol("ada", 1)
    bulk_key = api.key("bulk", "identify")
    create_job(api, bulk_key), create_job(api, bulk_key)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=(256 << 20) + 2 * len(CLIP)))
    assert api.post("/jobs", content=CLIP, headers=bulk_key).json()["code"] == "storage_full"
    assert api.post("/jobs", content=CLIP).status_code == 202


def test_a_job_fails_after_repeated_crashes_unless_it_has_saved(runner, api, tmp_path):
    api.enrol("ada", 1)
    _, stalled_id, saved_id = [create_job(api) for _ in range(3)]
    wait_until(lambda: runner.job_ids and execute_in_queue(tmp_path, "SELECT count(*) FROM workflow_status") == 3)
    with api.service.database.write() as db:
        db.execute(jobs_table.update().where(jobs_table.c.id == saved_id).values(position={"seconds": 30}))
    crash = "UPDATE workflow_status SET status = 'PENDING', executor_id = 'killed', recovery_attempts = 9"
    execute_in_queue(tmp_path, f"{crash} WHERE status = 'ENQUEUED'")
    runner.released.set()
    wait_until(lambda: all(job["finished_at"] for job in api.items("/jobs")))
    assert get_job(api, stalled_id)["error"]["code"] == "job_interrupted" and stalled_id not in runner.job_ids
    assert get_job(api, saved_id)["state"] == "done"


def test_a_job_runs_after_the_queue_loses_acknowledged_writes(runner, api, tmp_path):
    api.enrol("ada", 1)
    _, job_id = create_job(api), create_job(api)
    wait_until(lambda: runner.job_ids and execute_in_queue(tmp_path, "SELECT count(*) FROM workflow_status") == 2)
    own_executor = "(SELECT executor_id FROM workflow_status WHERE status = 'PENDING')"
    execute_in_queue(tmp_path, f"UPDATE workflow_status SET status = 'PENDING', executor_id = {own_executor}")
    execute_in_queue(tmp_path, "DELETE FROM queues")
    runner.released.set()
    wait_until(lambda: get_job(api, job_id)["state"] == "done")


def test_readiness_fails_while_the_queue_cannot_dispatch_jobs(runner, api, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_QUEUE_TIMEOUT_SECONDS", 1, raising=False)
    api.enrol("ada", 1)
    (tmp_path / "queue.db").write_text("not a database" * 100)
    job_id = create_job(api)
    wait_until(lambda: api.get("/readyz").json().get("code") == "job_queue_failing", 10)
    (tmp_path / "queue.db").unlink()
    runner.released.set()
    wait_until(lambda: get_job(api, job_id)["state"] == "done" and api.get("/readyz").is_success)


class FailoverProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy to PostgreSQL. After `fail_over`, existing connections stay open but carry nothing."""

    daemon_threads = True

    def __init__(self, database_url):
        super().__init__(("127.0.0.1", 0), None)
        self._upstream_url, self._generation = sa.make_url(database_url), 0
        self.url = self._upstream_url.set(port=self.server_address[1]).render_as_string(hide_password=False)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def fail_over(self):
        self._generation += 1

    def finish_request(self, request, _address):
        generation = self._generation
        with socket.create_connection(("127.0.0.1", self._upstream_url.port)) as upstream:

            def forward_bytes(source, destination):
                with suppress(OSError):
                    while data := source.recv(1 << 16):
                        if generation == self._generation:
                            destination.sendall(data)

            threading.Thread(target=forward_bytes, args=(upstream, request), daemon=True).start()
            forward_bytes(request, upstream)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def test_jobs_run_after_a_postgres_failover(runner, start_service, postgres, monkeypatch):
    runner.released.set()
    with FailoverProxy(postgres.new_database()) as proxy:
        (api := start_service(database_url=proxy.url)).enrol("ada", 1)
        first_id = create_job(api)
        wait_until(lambda: get_job(api, first_id).get("state") == "done")
        monkeypatch.setattr("gaitdef.gallery.storage.postgres.TIMEOUT_SECONDS", 1.5)
        proxy.fail_over()
        second_id = wait_until(lambda: api.post("/jobs", content=CLIP).json().get("job_id"))
        wait_until(lambda: get_job(api, second_id).get("state") == "done", 45)
        wait_until(lambda: api.get("/readyz").is_success)
        api.stop()

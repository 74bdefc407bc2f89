"""Replicas on a real PostgreSQL, with synthetic walks."""

import pkgutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from harness import replicas
from harness.live import wait_until


def test_killing_a_replica_and_the_database_loses_nothing_and_gives_no_stale_answer(postgres):
    result = replicas.measure_replicas(postgres, seconds=1)
    assert min(result[outcome] for outcome in ("enrol", "erase", "search", "no_answer", "database_unavailable")) > 0
    assert {fault: result[fault] for fault in replicas.FAULTS} == dict.fromkeys(replicas.FAULTS, 0)
    assert (result["outage"], result["healed"]) == ([503], [200])


def test_a_rolling_upgrade_never_compares_two_models(start_service, stub_embedder_class, postgres):
    url = postgres.new_database()
    old_replica = start_service(database_url=url)
    old_replica.enrol("ada", 1)
    new_replica = start_service(
        stub_embedder_class("second"), database_url=url
    )  # of the same shape, so that a mix-up would pass unnoticed
    for api, other_replica, person in ((new_replica, old_replica, 2), (old_replica, new_replica, 3)):
        api.enrol(f"p{person}", person)

        def get_candidates(other_replica=other_replica, person=person):
            reply = other_replica.identify(person)
            assert reply.is_success or reply.json()["code"] == "gallery_reembedding"
            return reply.json().get("candidates")

        nearest = wait_until(get_candidates)[0]
        assert (nearest["subject"], nearest["distance"]) == (f"p{person}", 0)


def test_concurrent_requests_share_the_minimum_connection_pool(start_service, postgres):
    api = start_service(database_url=postgres.new_database(), database_connections=4)
    assert api.enrol("ada", 1, name="Zoë 李", source="door").status_code == 201
    headers = api.key("door", "admin", ["default"])

    def send_requests(index):
        replies = api.enrol(f"p{index}", 2), api.identify(1, source="door"), api.get("/audit", headers=headers)
        return [reply.status_code for reply in (*replies, api.delete(f"/galleries/default/subjects/p{index}"))]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(send_requests, range(32))) == [[201, 200, 200, 204]] * 32
    with api.service.database.read() as db:
        assert (
            db.exec_driver_sql("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()").scalar() <= 4
        )
    assert api.items("/galleries/default/subjects") == [{"subject": "ada", "name": "Zoë 李", "walks": 1}]


def test_the_ray_serve_configuration_is_valid_and_a_replica_requires_shared_settings(monkeypatch, tmp_path):
    """`benchmarks.reliability.ray_serve` runs it on a cluster."""
    from ray.serve import Application
    from ray.serve.schema import ServeDeploySchema

    from gaitdef.service.http import ray_serve

    [application] = ServeDeploySchema(**yaml.safe_load(Path("docker/ray-serve.yaml").read_text())).applications
    assert isinstance(pkgutil.resolve_name(application.import_path), Application)
    monkeypatch.setenv("GAITDEF_DATA_DIR", str(tmp_path))
    with pytest.raises(ValueError, match="PostgreSQL"):
        ray_serve._create_replica_app()

"""Metrics, logs and request ids."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from harness.live import Server, generate_walk_npy, wait_until, write_small_model


def sum_metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return sum(entry.value for entry in samples if entry.name == name and labels.items() <= entry.labels.items())


def test_metrics_count_stages_batches_decisions_and_refusals_and_name_no_one(api):
    expected_increments = [
        ("gaitdef_requests_total", {"route": "identify", "status": "200"}, 1),
        ("gaitdef_requests_total", {"route": "none"}, 1),
        ("gaitdef_stage_seconds_count", {"stage": "embed"}, 2),
        ("gaitdef_stage_seconds_count", {"stage": "search"}, 1),
        ("gaitdef_batch_walks_sum", {}, 2),
        ("gaitdef_decisions_total", {"action": "identify"}, 1),
        ("gaitdef_refusals_total", {"code": "unsupported_format"}, 1),
        ("gaitdef_pending_walks", {}, 0),
    ]
    initial_values = [sum_metric(api, name, **labels) for name, labels, _ in expected_increments]
    api.enrol("ada-0042", 1, gallery="oncology")
    api.identify(1, gallery="oncology")
    api.post("/identify", content=b"not a walk")
    api.get("/ada-0042")
    for (name, labels, increment), initial_value in zip(expected_increments, initial_values, strict=True):
        assert sum_metric(api, name, **labels) == initial_value + increment, (name, labels)
    text = api.get("/metrics", headers=api.key("scraper", "monitor")).raise_for_status().text
    assert "ada-0042" not in text
    assert "oncology" not in text
    assert api.get("/metrics", headers={"Authorization": ""}).status_code == 401


def test_every_response_has_a_request_id_and_only_a_valid_client_id_is_reused(start_service, stub_embedder_class):
    model = stub_embedder_class()
    model.embed = lambda walks: np.full((len(walks), *model.shape), np.nan, np.float32)
    api = start_service(model)
    assert api.get("/model", headers={"X-Request-ID": "trace-7"}).headers["x-request-id"] == "trace-7"
    assert len(api.get("/model", headers={"X-Request-ID": 'a "b"', "Authorization": ""}).headers["x-request-id"]) == 32
    with TestClient(api.app, raise_server_exceptions=False, headers=api.headers) as non_raising_client:
        failed = non_raising_client.post("/identify", content=generate_walk_npy(1), headers={"X-Request-ID": "trace-8"})
    assert (failed.status_code, failed.headers["x-request-id"]) == (500, "trace-8")


def test_workers_share_their_metrics_even_if_one_is_killed_and_log_json(tmp_path):
    def read_log_lines():
        return [json.loads(line) for line in server.log.read_text().splitlines()]

    def get_worker_pids():
        return {line["process"] for line in read_log_lines() if line.get("route") == "identify"}

    def identify(_):
        return server.http.post("/identify", content=generate_walk_npy(1)).raise_for_status().headers["x-request-id"]

    def have_both_workers_responded():
        request_ids.extend(pool.map(identify, range(4)))
        return len(get_worker_pids()) == 2

    request_ids = []
    with Server(tmp_path, 2, model=write_small_model(tmp_path)) as server, ThreadPoolExecutor(4) as pool:
        server.http.headers["Connection"] = "close"  # so that any worker may take the next request
        assert wait_until(have_both_workers_responded, 60)
        assert {sum_metric(server.http, "gaitdef_decisions_total") for _ in range(6)} == {len(request_ids)}
        os.kill(get_worker_pids().pop(), signal.SIGKILL)
        assert sum_metric(server.http, "gaitdef_decisions_total") == len(request_ids)
        server.kill()
    assert {line["request_id"] for line in read_log_lines() if line.get("route") == "identify"} == set(request_ids)

import pytest
import sqlalchemy as sa
import torch

from gaitdef.gallery.storage.schema import templates
from gaitdef.model.embedder import Embedder
from gaitdef.model.network.model_file import load_model, save_model
from harness.live import wait_until


def test_new_weights_open_an_old_gallery(start_service, shipped_embedder, tmp_path):
    old_api = start_service(shipped_embedder)
    old_api.enrol("ada", 1)
    old_api.stop()
    net, info = load_model(None)
    with torch.no_grad():
        next(net.parameters()).mul_(-1)
    save_model(tmp_path / "new.safetensors", net, info)
    new_api = start_service(Embedder(tmp_path / "new.safetensors", "cpu"))
    assert wait_until(lambda: new_api.get("/readyz").is_success)
    reply = new_api.identify(1).json()
    assert reply["model"] != shipped_embedder.fingerprint
    assert reply["candidates"][0]["distance"] == pytest.approx(0, abs=0.05)


def test_reembedding_shows_progress_answers_503_meanwhile_and_resumes(start_service, stub_embedder_class):
    old_api = start_service()
    for index in range(20):
        old_api.enrol(f"p{index}", 1 + (index == 19))
    old_api.stop()

    slow_model = stub_embedder_class("second", (2, 96))
    slow_model.running.clear()
    new_api = start_service(slow_model)
    assert wait_until(lambda: slow_model.batches)
    assert new_api.get("/readyz").status_code == 503
    assert new_api.get("/galleries/default").json()["walks_to_reembed"] == 20
    new_api.service.background_tasks._stopping.set()  # stop after the current batch
    slow_model.running.set()
    new_api.service.background_tasks.close()
    refused = new_api.identify(2)
    assert (refused.status_code, refused.json()["code"]) == (503, "gallery_reembedding")
    assert "retry-after" in refused.headers
    remaining_count = new_api.get("/galleries/default").json()["walks_to_reembed"]
    assert 0 < remaining_count < 20
    new_api.stop()

    restarted_model = stub_embedder_class("second", (2, 96))
    resumed = start_service(restarted_model)
    assert wait_until(lambda: resumed.get("/readyz").is_success)
    assert sum(restarted_model.batches) == remaining_count
    assert resumed.identify(2).json()["subject"] == "p19"


def test_workers_with_different_models_each_reembed_the_others_enrolments(start_service, stub_embedder_class):
    old_api, new_api = start_service(), start_service(stub_embedder_class("second"))
    old_api.enrol("ada", 1)
    new_api.enrol("bo", 2)
    for api in (old_api, new_api):
        assert wait_until(lambda api=api: api.identify(1).is_success)
        assert [api.identify(person).json()["candidates"][0]["distance"] for person in (1, 2)] == [0, 0]


def test_a_damaged_walk_keeps_its_gallery_unavailable_until_it_is_deleted(start_service, stub_embedder_class, caplog):
    old_api = start_service()
    damaged_walk_id = old_api.enrol("ada", 1).json()["walk_id"]
    old_api.enrol("bo", 2)
    with old_api.service.database.write() as db:
        db.execute(sa.update(templates).where(templates.c.walk_id == damaged_walk_id).values(masks=b"damaged"))
    new_api = start_service(stub_embedder_class("second"))
    assert wait_until(lambda: new_api.get("/readyz").is_success)
    assert new_api.identify(2).status_code == 503
    assert damaged_walk_id in caplog.text
    new_api.delete("/galleries/default/subjects/ada")
    assert new_api.identify(2).json()["subject"] == "bo"

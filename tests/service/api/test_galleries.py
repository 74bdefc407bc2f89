import io
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
from pycocotools import mask as coco

from gaitdef.model import synthetic
from harness.live import generate_walk_npy, wait_until

ADA = "/galleries/default/subjects/ada"


def test_a_repeated_upload_creates_no_duplicate_but_updates_details(api):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: api.enrol("ada", 1, source="gate-1"), range(4)))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 200, 201]
    assert len({reply.json()["walk_id"] for reply in replies}) == 1
    assert api.enrol("ada", 1, consent="form 7").json()["duplicate"]
    [walk] = api.items(f"{ADA}/walks")
    assert (walk["source"], walk["consent"]) == ("gate-1", "form 7")


def test_pagination_has_no_gaps_when_rows_are_deleted_between_pages(api):
    for number in range(5):
        api.enrol(f"p{number}", 1)
    path = "/galleries/default/subjects"
    first = api.get(path, params={"limit": 2}).json()
    api.delete(f"{path}/p1")
    second = api.get(path, params={"limit": 3, "cursor": first["next"]}).json()
    assert [item["subject"] for item in first["items"] + second["items"]] == ["p0", "p1", "p2", "p3", "p4"]
    assert second["next"] is None
    assert api.items("/galleries")[0].items() >= {"gallery": "default", "subjects": 4, "walks": 4}.items()


def test_a_name_is_sent_in_the_body_and_can_be_changed(api):
    assert api.post(f"{ADA}/walks?name=Ada", content=generate_walk_npy(1)).status_code == 422
    masks = [coco.encode(np.asfortranarray(mask // 255)) for mask in synthetic.render_walk(1, frames=60)]
    body = {"name": "艾达", "masks": [{"size": mask["size"], "counts": mask["counts"].decode()} for mask in masks]}
    assert api.post(f"{ADA}/walks", json=body).status_code == 201
    assert api.get(ADA).json() == {"subject": "ada", "name": "艾达", "walks": 1}
    assert api.patch(ADA, json={"name": "x'); DROP TABLE walks;--"}).json()["name"] == "x'); DROP TABLE walks;--"
    assert api.patch(ADA, json={"name": "\x1b[2J"}).status_code == 422
    assert "Content-Type" in api.patch(ADA, data={"name": "Ada"}).json()["detail"]
    assert api.enrol("not an id", 1).status_code == 422


def test_deleting_a_walk_a_subject_or_a_gallery_takes_effect_on_another_worker(start_service):
    first_worker, second_worker = start_service(), start_service()

    def get_distances():
        return {
            candidate["subject"]: candidate["distance"] for candidate in second_worker.identify(1).json()["candidates"]
        }

    walk_id = first_worker.enrol("ada", 1).json()["walk_id"]
    first_worker.enrol("ada", 1, take=1)
    first_worker.enrol("bo", 2)
    assert get_distances()["ada"] == 0
    assert first_worker.delete(f"/galleries/default/subjects/bo/walks/{walk_id}").json()["code"] == "walk_not_found"
    assert first_worker.delete(f"{ADA}/walks/{walk_id}").status_code == 204
    assert get_distances()["ada"] > 0
    assert first_worker.delete(ADA).status_code == 204
    assert get_distances().keys() == {"bo"}
    assert first_worker.delete(ADA).status_code == 404
    assert first_worker.delete("/galleries/default").status_code == 204
    first_worker.enrol("cy", 3)
    assert get_distances().keys() == {"cy"}


def test_an_empty_walk_id_does_not_erase_the_subject(api):
    api.enrol("ada", 1)
    assert api.delete(f"{ADA}/walks/").status_code == api.delete(f"{ADA}/").status_code == 404
    assert api.get(ADA).json()["walks"] == 1


def test_erasure_leaves_no_id_name_consent_or_embedding_on_disk(api, tmp_path):
    api.enrol("bo", 2)
    api.enrol("ada-0042", 1, name="Ada Lovelace", consent="signed form 7781")
    api.identify(1)
    embedding = np.float16(api.post("/embed", content=generate_walk_npy(1)).json()["embedding"])
    markers = [b"ada-0042", b"Ada Lovelace", b"signed form 7781", embedding.tobytes()[:64]]

    def find_markers_on_disk():
        content = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        return [marker for marker in markers if marker in content]

    assert find_markers_on_disk() == markers
    api.delete("/galleries/default/subjects/ada-0042")
    assert find_markers_on_disk() == []
    [search] = api.items("/audit", action="identify")
    assert search["subject"] is None
    assert search["subject_ref"] == api.items("/audit", action="erase_subject")[0]["subject_ref"]


def test_an_expired_walk_is_never_matched_and_its_subject_is_erased(api):
    api.service.background_tasks.close()  # so that only the search can detect the expiry
    expiry = datetime.now(UTC) + timedelta(hours=1)
    api.enrol("ada", 1, expires_at=expiry.isoformat())
    assert api.identify(1).json()["subject"] == "ada"
    api.enrol("ada", 1, expires_at=(datetime.now(UTC) + timedelta(seconds=1)).isoformat()).raise_for_status()
    time.sleep(1)
    assert api.identify(1).json()["candidates"] == []
    assert api.get(ADA).status_code == 404
    assert len(api.items("/audit", action="expire")) == 1
    assert api.enrol("ada", 1, expires_at="2001-01-01T00:00:00Z").status_code == 422


def test_expiry_needs_no_request(api):
    api.enrol("ada", 1, expires_at=(datetime.now(UTC) + timedelta(seconds=1)).isoformat()).raise_for_status()
    assert wait_until(lambda: api.items("/audit", action="expire"))


def test_an_admin_can_read_the_stored_masks_and_that_is_audited(api):
    walk = api.enrol("ada", 1).json()
    masks = np.load(io.BytesIO(api.get(f"{ADA}/walks/{walk['walk_id']}/masks").content))
    assert masks.shape == (walk["walk"]["frames_used"], 64, 44)
    assert api.items("/audit")[0]["action"] == "read_masks"

import io
import threading
import zipfile

import cv2
import numpy as np
import pytest

from gaitdef.gallery.index.nearest import Index
from gaitdef.model import synthetic
from harness.live import generate_walk_npy, serialize_array

TRUNCATED_MULTIPART = b'--b\r\nContent-Disposition: form-data; name="walk"; filename="1.png"\r\n\r\nx\r\n--b\r\n'


def encode_png_frames(person, take=0):
    masks = synthetic.render_walk(person, frames=60, take=take)
    return [(f"{index}.png", cv2.imencode(".png", mask)[1].tobytes()) for index, mask in enumerate(masks)]


def test_the_shipped_model_ranks_a_new_walk_of_an_enrolled_walker_first_after_a_restart(
    start_service, shipped_embedder
):
    api = start_service(shipped_embedder)
    for person in (1, 2, 3):
        assert api.enrol(f"p{person}", person).status_code == 201
    api.stop()
    reply = (
        start_service(shipped_embedder)
        .post("/identify", files=[("walk", part) for part in encode_png_frames(2, take=1)])
        .json()
    )
    assert reply["candidates"][0]["subject"] == "p2"
    assert reply["model"] == shipped_embedder.fingerprint
    assert reply["walk"]["frames_used"] + reply["walk"]["frames_dropped"] == 60


def test_a_match_names_the_person_once_with_their_nearest_walk(api):
    api.enrol("ada", 1, name="Ада Лавлейс")
    nearest_walk_id = api.enrol("ada", 1, take=1).json()["walk_id"]
    api.enrol("bo", 2)
    response = api.identify(1, take=1)
    reply = response.json()
    assert (reply["decision"], reply["subject"], reply["reason"]) == ("match", "ada", None)
    assert [candidate["subject"] for candidate in reply["candidates"]] == ["ada", "bo"]
    assert reply["candidates"][0].items() >= {"walk_id": nearest_walk_id, "name": "Ада Лавлейс", "distance": 0}.items()
    stages = [stage.split(";dur=")[0] for stage in response.headers["server-timing"].split(", ")]
    assert stages == ["receive", "wait", "read", "prepare", "embed", "search", "audit"]
    assert len(api.identify(1, top_k=1).json()["candidates"]) == 1


def test_a_stranger_is_unknown_with_a_reason(api):
    assert api.identify(1).json()["reason"] == "empty_gallery"
    api.enrol("ada", 1)
    reply = api.identify(2).json()
    assert (reply["decision"], reply["subject"]) == ("unknown", None)
    assert reply["reason"] not in (None, "empty_gallery")


def test_two_people_with_the_same_walk_are_ambiguous_even_at_top_1(api):
    api.enrol("ada", 1)
    api.enrol("bo", 1)
    assert api.identify(1, top_k=1).json()["subject"] is None


def test_galleries_are_isolated_and_a_mistyped_one_is_an_error(api):
    api.enrol("ada", 1, gallery="north")
    api.enrol("bo", 2, gallery="south")
    assert [candidate["subject"] for candidate in api.identify(1, gallery="south").json()["candidates"]] == ["bo"]
    assert api.identify(1, gallery="nroth").json()["code"] == "gallery_not_found"
    assert api.identify(1, galery="north").json()["code"] == "invalid_request"


def test_verify_returns_only_the_claimed_subject(api):
    api.enrol("ada", 1)
    api.enrol("bo", 2)

    def verify(subject):
        return api.post("/verify", params={"subject": subject}, content=generate_walk_npy(1))

    assert verify("ada").json()["subject"] == "ada"
    assert verify("bo").json()["decision"] == "unknown"
    assert [candidate["subject"] for candidate in verify("bo").json()["candidates"]] == ["bo"]
    assert verify("cy").json()["code"] == "subject_not_found"


def test_the_requests_target_overrides_the_gallerys_which_overrides_the_default(api):
    api.enrol("ada", 1)
    assert api.identify(1).json()["false_match_target"] == 0.01
    assert api.put("/galleries/default", json={"false_match_target": 0.001}).json()["false_match_target"] == 0.001
    assert api.identify(1).json()["false_match_target"] == 0.001
    assert api.identify(1, false_match_target=0.05).json()["false_match_target"] == 0.05
    assert api.identify(1, false_match_target="nan").status_code == 422


def test_frames_an_archive_and_a_bare_body_give_one_embedding(api):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for name, content in encode_png_frames(1):
            file.writestr(name, content)
    replies = [
        api.post("/embed", files=[("walk", part) for part in encode_png_frames(1)]),
        api.post("/embed", files={"walk": ("walk.zip", archive.getvalue())}),
        api.post("/embed", content=archive.getvalue(), headers={"Content-Type": "application/x-www-form-urlencoded"}),
    ]
    first, *other_embeddings = (reply.json()["embedding"] for reply in replies)
    assert np.shape(first) == (4, 48)
    assert other_embeddings == [first, first]


def test_a_rate_may_come_as_fps_or_timestamps_in_the_query_or_the_form(api):
    walk, timestamps = generate_walk_npy(1), ",".join(str(frame / 20) for frame in range(60))
    replies = [
        api.post("/embed", content=walk, params={"fps": 20}),
        api.post("/embed", content=walk, params={"timestamps": timestamps}),
        api.post("/embed", files={"walk": walk}, data={"fps": "20"}),
        api.post("/embed", files={"walk": walk}, data={"timestamps": f"[{timestamps}]"}),
    ]
    first, *other_embeddings = (reply.json()["embedding"] for reply in replies)
    assert other_embeddings == [first] * 3
    assert api.post("/embed", content=walk).json()["embedding"] != first


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"content": b""}, 422, "walk_missing"),
        ({"files": {"video": b"x"}}, 422, "walk_missing"),
        ({"content": b"plain text, no masks"}, 415, "unsupported_format"),
        ({"content": serialize_array(synthetic.render_walk(1, frames=8))}, 422, "too_few_frames"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "bad_multipart"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, 400, "bad_multipart"),
        (
            {"content": TRUNCATED_MULTIPART, "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
            400,
            "bad_multipart",
        ),
        ({"files": {"walk": b"x"}, "data": {"fps": "SECRET"}}, 422, "invalid_request"),
        ({"files": {"walk": b"x"}, "data": {"gallery": "other"}}, 422, "invalid_request"),
    ],
)
def test_bad_input_gets_a_problem_document_that_does_not_repeat_it(api, body, status, code):
    response = api.post("/identify", **body)
    assert response.headers["content-type"] == "application/problem+json"
    assert (response.status_code, response.json()["status"], response.json()["code"]) == (status, status, code)
    assert "SECRET" not in response.text


def test_an_in_memory_gallery_is_searchable_before_its_shortlist_is_fitted(start_service, monkeypatch):
    api = start_service()
    api.enrol("ada", 1)
    api.stop()
    released, fit_results = threading.Event(), []
    monkeypatch.setattr(Index, "refit_shortlist", lambda _: fit_results.append(released.wait(10)))
    api = start_service()
    assert api.get("/readyz").is_success
    assert api.identify(1).json()["subject"] == "ada"
    assert not fit_results
    released.set()

"""False-match probabilities, screening and drift over HTTP, with a stub model that returns given embeddings."""

from typing import get_args

import numpy as np
import pytest

from gaitdef.gallery.scoring.decision import REMEDIES, PassReason
from harness.live import generate_walk_npy

SCAN, SOURCES = "/galleries/default/scan", "/galleries/default/sources"


def make_embedding(seed):
    return np.random.default_rng(seed).standard_normal((4, 48), np.float32)


def make_nearby_embedding(seed, take):
    return make_embedding(seed) + 0.4 * make_embedding(1000 + take)


@pytest.fixture
def scripted_api(start_service, stub_embedder_class):
    model = stub_embedder_class()
    api = start_service(model)

    def set_embedding(embedding, magnitude=1, spread=1):
        """Makes the model return `embedding` for every later walk."""
        model.magnitude, model.spread = magnitude, spread
        model.embed = lambda walks: np.stack([embedding] * len(walks))
        return api

    api.set_embedding = set_embedding
    return api


def get_flag_codes(reply):
    return [flag["code"] for flag in reply["flags"]]


def test_every_candidate_has_a_false_match_probability_and_the_target_decides(scripted_api):
    for person in range(3):
        scripted_api.set_embedding(make_embedding(person)).enrol(f"p{person}", 1)
    reply = (
        scripted_api.set_embedding(make_embedding(0) + 1.1 * make_embedding(9))
        .identify(1, false_match_target=0.3)
        .json()
    )
    first, *other_probabilities = (candidate["false_match_probability"] for candidate in reply["candidates"])
    assert reply["subject"] == "p0"
    assert 0 < first < 0.3 < min(other_probabilities)
    assert scripted_api.identify(1, false_match_target=first / 2).json()["reason"] == "weak_match"
    verified = scripted_api.post("/verify", params={"subject": "p0"}, content=generate_walk_npy(1)).json()
    assert verified["candidates"][0]["false_match_probability"] == first


def test_a_small_target_or_a_large_gallery_is_marked_extrapolated(scripted_api):
    scripted_api.set_embedding(make_embedding(0)).enrol("p0", 1)
    reply = scripted_api.identify(1).json()
    assert (reply["extrapolated"], reply["candidates"][0]["extrapolated"]) == (False, True)
    assert scripted_api.identify(1, false_match_target=1e-4).json()["extrapolated"]
    for person in range(1, 26):
        scripted_api.set_embedding(make_embedding(person)).enrol(f"p{person}", 1)
    assert scripted_api.identify(1).json()["extrapolated"]


def test_an_uncalibrated_model_returns_unknown_with_a_reason(start_service, stub_embedder_class):
    model = stub_embedder_class()
    model.calibration = {}
    api = start_service(model)
    assert api.enrol("ada", 1).json()["flags"] is None
    verified = api.post("/verify", params={"subject": "ada"}, content=generate_walk_npy(1))
    for reply in (api.identify(1).json(), verified.json()):
        assert (reply["subject"], reply["reason"]) == (None, "uncalibrated")
        assert reply["candidates"][0].items() >= {"distance": 0, "false_match_probability": None}.items()
    for path in (SCAN, SOURCES):
        assert (api.get(path).status_code, api.get(path).json()["code"]) == (409, "model_uncalibrated")


def test_a_degraded_enrolment_is_flagged_and_causes_no_false_match(scripted_api):
    enrolled = scripted_api.set_embedding(0.6 * make_embedding(0), magnitude=1.6, spread=0.7).enrol("ada", 1).json()
    assert (get_flag_codes(enrolled), enrolled["walk"]["quality"]) == (["degraded"], 0.62)
    scripted_api.set_embedding(make_embedding(1)).enrol("bo", 1)
    assert [item["subject"] for item in scripted_api.items(SCAN)] == ["ada"]
    reply = scripted_api.set_embedding(0.6 * make_embedding(2), magnitude=1.6).identify(1).json()
    assert (reply["candidates"][0]["subject"], reply["reason"]) == ("ada", "degraded_walk")
    assert "masks" in reply["remedy"]


def test_a_walk_of_very_low_quality_is_searched_for_but_not_enrolled(scripted_api):
    refused = scripted_api.set_embedding(make_embedding(0), magnitude=2).enrol("ada", 1)
    assert (refused.status_code, refused.json()["code"], scripted_api.items("/galleries")) == (422, "low_quality", [])
    assert scripted_api.items("/audit")[0]["details"] == {"code": "low_quality"}
    assert scripted_api.identify(1).json()["walk"]["quality"] == 0.5


def test_every_reason_has_a_remedy():
    assert set(REMEDIES) == {*get_args(PassReason), "different_people"}


def test_an_enrolment_costs_three_embeddings_and_a_search_one(start_service, stub_embedder_class):
    model, counts = stub_embedder_class(), []
    embed = model.embed
    model.embed = lambda walks: counts.append(len(walks)) or embed(walks)
    api = start_service(model)
    api.enrol("ada", 1)
    assert api.identify(1).json()["remedy"] is None
    assert counts == [3, 1]


def test_a_misfiled_walk_is_flagged_at_enrolment_on_a_retry_and_by_a_scan(scripted_api):
    for person, subject in enumerate(("ada", "bo", "cy")):
        for take in (0, 1):
            assert (
                get_flag_codes(
                    scripted_api.set_embedding(make_nearby_embedding(person, take)).enrol(subject, 1, take).json()
                )
                == []
            )
    assert scripted_api.items(SCAN) == []
    misfiled, retried = (
        scripted_api.set_embedding(make_nearby_embedding(0, 2)).enrol("bo", 2).json() for _ in range(2)
    )
    assert get_flag_codes(misfiled) == get_flag_codes(retried) == ["resembles_other", "unlike_own"]
    assert misfiled["flags"][0]["other_subject"] == "ada"
    assert scripted_api.items("/audit", action="enrol")[0]["details"] == {"flags": get_flag_codes(misfiled)}

    first = scripted_api.get(SCAN, params={"limit": 4}).json()
    second = scripted_api.get(SCAN, params={"limit": 4, "cursor": first["next"]}).json()
    assert [item["subject"] for item in first["items"]] == ["ada", "ada"]
    assert [(item["walk_id"], item["flags"]) for item in second["items"]] == [(misfiled["walk_id"], misfiled["flags"])]
    assert second["next"] is None
    scripted_api.delete(f"/galleries/default/subjects/bo/walks/{misfiled['walk_id']}")
    assert scripted_api.items(SCAN) == []


def test_a_walk_close_to_every_subject_is_flagged(scripted_api):
    for person in range(6):
        scripted_api.set_embedding(make_embedding(person)).enrol(f"p{person}", 1)
    assert "resembles_many" in get_flag_codes(scripted_api.set_embedding(0 * make_embedding(0)).enrol("hub", 1).json())


def test_uniformly_smaller_distances_flag_only_the_misfiled_walk(scripted_api):
    for person in range(12):
        flags = get_flag_codes(
            scripted_api.set_embedding(0.7 * make_embedding(person), spread=0.55).enrol(f"p{person}", 1).json()
        )
        assert flags == []
    assert scripted_api.items(SCAN) == []
    assert "resembles_other" in get_flag_codes(
        scripted_api.set_embedding(0.7 * make_nearby_embedding(0, 1), spread=0.55).enrol("p1", 2).json()
    )


def test_drift_is_shown_for_the_source_that_has_it(scripted_api):
    for person in range(6):
        scripted_api.set_embedding(make_embedding(person)).enrol(f"p{person}", 1)
    for take in range(20):
        scripted_api.set_embedding(make_nearby_embedding(take % 6, take)).identify(1, source="good")
        scripted_api.set_embedding(0.3 * make_embedding(50 + take)).identify(1, source="flat")
        scripted_api.set_embedding(make_nearby_embedding(take % 6, take), magnitude=1.6).identify(1, source="thick")
        scripted_api.set_embedding(make_embedding(take % 6) + 0.9 * make_embedding(80 + take)).identify(
            1, source="coats"
        )
        scripted_api.post("/identify", content=b"no masks", params={"source": "broken"})
    scripted_api.identify(1, source="new")
    items_by_source = {item["source"]: item for item in scripted_api.items(SOURCES)}
    assert {source: item["drift"] for source, item in items_by_source.items()} == {
        "broken": ["often_refused"],
        "coats": ["matches_farther"],
        "flat": ["strangers_nearer"],
        "good": [],
        "new": None,
        "thick": ["often_degraded"],
    }
    assert (items_by_source["good"]["searches"], items_by_source["good"]["matched"]) == (20, 20)
    page = scripted_api.get(SOURCES, params={"limit": 2, "cursor": "flat"}).json()
    assert ([item["source"] for item in page["items"]], page["next"]) == (["good", "new"], "new")


def test_scans_and_drift_need_an_admin_key_and_a_gallery(scripted_api):
    enrol_key = scripted_api.key("desk", "enrol")
    for path in (SCAN, SOURCES):
        assert scripted_api.get(path, headers=enrol_key).status_code == 403
        assert scripted_api.get(path).json()["code"] == "gallery_not_found"

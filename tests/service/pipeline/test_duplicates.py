"""Enrolling under an id, or with a walk, that the gallery has already. Every walk is synthetic."""

import io
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from harness.live import generate_walk_npy

ADA = "/galleries/default/subjects/ada"


def format_future_time(**offset):
    return (datetime.now(UTC) + timedelta(**offset)).isoformat()


def test_a_different_name_for_an_existing_id_changes_nothing(api):
    api.enrol("ada", 1, name="Zoë")
    refused = api.enrol("ada", 2, name="Bo")
    assert (refused.status_code, refused.json()["code"]) == (409, "name_conflict")
    assert api.get(ADA).json() == {"subject": "ada", "name": "Zoë", "walks": 1}
    assert api.items("/audit")[0]["details"] == {"code": "name_conflict"}
    assert api.enrol("ada", 1, take=1, name="Zoe\u0308").status_code == api.enrol("ada", 1, take=2).status_code == 201


def test_a_subject_with_no_name_can_be_given_one(api):
    api.enrol("ada", 1)
    api.enrol("ada", 1, take=1, name="Ada")
    assert api.get(ADA).json()["name"] == "Ada"


@pytest.mark.parametrize("initial_options", [{}, {"expires_at": format_future_time(days=30)}])
def test_only_an_admin_can_set_an_earlier_expiry(api, initial_options):
    def resend(expires_at, **headers):
        return api.post(
            f"{ADA}/walks", content=generate_walk_npy(1), params={"expires_at": expires_at}, headers=headers
        )

    api.enrol("ada", 1, **initial_options)
    enrol_key, initial_walks = api.key("desk", "enrol"), api.items(f"{ADA}/walks")
    refused = resend(format_future_time(seconds=60), **enrol_key)
    assert (refused.status_code, refused.json()["code"], api.items(f"{ADA}/walks")) == (
        409,
        "expiry_conflict",
        initial_walks,
    )
    assert resend(format_future_time(days=1)).json()["changed"] == ["expires_at"]
    assert resend(format_future_time(days=2), **enrol_key).json()["changed"] == ["expires_at"]


def test_a_resend_reports_the_changed_fields(api):
    api.enrol("ada", 1, consent="form 7", source="gate")
    assert api.enrol("ada", 1, consent="form 7").json()["changed"] == []
    assert api.enrol("ada", 1, consent="form 8", source="gate").json()["changed"] == ["consent"]
    assert api.items("/audit")[0]["details"] == {"changed": ["consent"]}


def test_a_resend_with_the_right_rate_corrects_the_walk_in_every_process(start_service):
    api, other_api = start_service(), start_service()

    def get_distance(worker):
        return worker.identify(1, fps=20).json()["candidates"][0]["distance"]

    walk_id = api.enrol("ada", 1, consent="form 7").json()["walk_id"]
    assert get_distance(other_api) > 0
    corrected = api.enrol("ada", 1, fps=20).json()
    assert (corrected["walk_id"], corrected["changed"]) == (walk_id, ["fps"])
    assert api.enrol("ada", 1).json()["changed"] == api.enrol("ada", 1, fps=20).json()["changed"] == []
    assert get_distance(api) == get_distance(other_api) == get_distance(start_service()) == 0
    assert [walk["consent"] for walk in api.items(f"{ADA}/walks")] == ["form 7"]
    assert len(np.load(io.BytesIO(api.get(f"{ADA}/walks/{walk_id}/masks").content))) == 60

    query = {"walk_id": [walk_id, "unknown"]}
    assert api.get("/galleries/default/erased", params=query).json() == {"erased": [], "subjects": {walk_id: "ada"}}
    api.delete(ADA)
    assert api.get("/galleries/default/erased", params=query).json() == {"erased": [walk_id], "subjects": {}}


def test_new_subject_refuses_an_id_in_use_and_allows_a_retry(api):
    assert [api.enrol("ada", 1, new_subject="true").status_code for _ in range(2)] == [201, 200]
    refused = api.enrol("ada", 2, new_subject="true")
    assert (refused.status_code, refused.json()["code"]) == (409, "subject_exists")
    assert api.get("/galleries/default/subjects/ada").json()["walks"] == 1

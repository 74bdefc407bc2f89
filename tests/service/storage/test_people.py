"""Finding, merging, renumbering and exporting people, and asking the audit log about them."""

import csv
import io
import json
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

from gaitdef.cli.main import app
from harness.live import generate_walk_npy

PEOPLE = "/galleries/default/subjects"


@pytest.fixture(params=["sqlite", "postgres"])
def replicas(request, start_service):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None
    return start_service(database_url=url), start_service(database_url=url)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("soren", ["p0"]),
        ("OBRIEN", ["p0"]),
        ("o\u2019brien", ["p0"]),
        ("Åberg Zoë", ["p1"]),
        ("ivan", ["p2"]),
        ("p3", ["p3"]),
        ("zoe brien", []),
    ],
)
def test_a_name_is_found_in_any_spelling_and_order(api, text, expected):
    for person, name in enumerate(["Søren O'Brien", "Zoë Åberg", "Иван Петров", ""]):
        api.enrol(f"p{person}", person, name=name)
    page = api.post("/galleries/default/find", json={"text": text}).json()
    assert ([item["subject"] for item in page["items"]], page["total"]) == (expected, len(expected))
    for search_text in ("", "p"):
        first = api.post("/galleries/default/find", json={"text": search_text, "limit": 3}).json()
        last = api.post("/galleries/default/find", json={"text": search_text, "cursor": first["next"]}).json()
        assert (first["total"], len(first["items"]), last["items"][0]["subject"], last["next"]) == (4, 3, "p3", None)


def test_a_merge_and_an_id_change_propagate_to_every_replica_and_the_audit_log(replicas):
    first_replica, second_replica = replicas
    (
        first_replica.enrol("ada", 1),
        first_replica.enrol("ada2", 1),
        first_replica.enrol("ada2", 2, name="Ada"),
        first_replica.enrol("bo", 3),
    )
    search = second_replica.identify(2).json()
    assert search["subject"] == "ada2"
    assert first_replica.post(f"{PEOPLE}/ada2/merge", json={"into": "ada"}).json() == {
        "subject": "ada",
        "name": "Ada",
        "walks": 2,
    }
    refusals = [first_replica.post(f"{PEOPLE}/ada/merge", json={"into": into}) for into in ("ada", "ada2")]
    refusals += [first_replica.post(f"{PEOPLE}/ada/id", json={"subject": "bo"})]
    refusals += [
        first_replica.post(f"{PEOPLE}/ada/merge", json={"into": "bo"}, headers=first_replica.key("desk", "enrol"))
    ]
    assert [item.json()["code"] for item in refusals] == [
        "same_subject",
        "subject_not_found",
        "subject_exists",
        "role_forbidden",
    ]
    assert first_replica.post(f"{PEOPLE}/ada/id", json={"subject": "emp-1"}).json()["walks"] == 2
    assert [second_replica.identify(person).json()["subject"] for person in (1, 2, 3)] == ["emp-1", "emp-1", "bo"]
    assert [row["subject"] for row in second_replica.items("/audit", subject="emp-1", action="enrol")] == ["emp-1"] * 3
    review_reply = second_replica.post(
        f"/searches/{search['search_id']}/reviews", json={"verdict": "confirmed", "subject": "emp-1"}
    )
    assert review_reply.json()["subject"] == "emp-1"
    first_replica.delete(f"{PEOPLE}/emp-1")
    assert [row["subject"] for row in second_replica.items("/audit", action="enrol")] == ["bo", None, None, None]


def test_the_audit_log_is_filtered_by_person_time_and_source(replicas, route_commands_to):
    api, _ = replicas
    api.enrol("ada", 1, name="@Ada"), api.enrol("bo", 2), api.enrol("cy", 3, gallery="yard")
    matched, runner_up = api.identify(1, source="door").json(), api.identify(2).json()
    api.identify(2, top_k=1)
    claimed = api.post("/verify?subject=ada", content=generate_walk_npy(9)).json()
    searches = [row for row in api.items("/audit", subject="ada") if row["search_id"]]
    assert [row["id"] for row in searches] == [item["search_id"] for item in (claimed, runner_up, matched)]
    assert [row["name"] for row in api.items("/audit", source="door")] == ["@Ada"]
    rows_in_range = api.items(
        "/audit", subject="ada", since=searches[2]["at"][:-4] + "Z", until=searches[0]["at"][:-4] + "Z"
    )
    assert runner_up["search_id"] in [row["id"] for row in rows_in_range] and "enrol" not in [
        row["action"] for row in rows_in_range
    ]
    assert api.get("/audit?subject=ada", headers=api.key("yard", "admin", ["yard"])).status_code == 403

    def post_review(verdict, subject):
        return api.post(
            f"/searches/{matched['search_id']}/reviews", json={"verdict": verdict, "subject": subject}
        ).json()

    assert post_review("confirmed", "ada") == post_review("confirmed", "ada")
    assert post_review("confirmed", "bo")["code"] == "already_confirmed"
    assert [post_review("rejected", "ada")["outcome"], post_review("confirmed", "bo")["outcome"]] == [
        "rejected",
        "confirmed",
    ]
    route_commands_to(api)
    assert "rejected ada, confirmed bo" in CliRunner().invoke(app, ["audit", "--source", "door"]).stdout
    csv_text = CliRunner().invoke(app, ["audit", "--source", "door", "--csv"]).stdout_bytes.decode("utf-8-sig")
    assert [(row["name"], row["reviews"]) for row in csv.DictReader(io.StringIO(csv_text))] == [
        ("'@Ada", "rejected ada; confirmed bo")
    ]


def test_an_export_contains_all_of_one_subjects_data_and_none_of_anothers(api, route_commands_to, tmp_path):
    walk_id = api.enrol("ada", 1, name="Ada", consent="form 7").json()["walk_id"]
    other_walk_id = api.enrol("secret-bo", 2, name="Secret Bo").json()["walk_id"]
    api.identify(1)
    api.post(f"/searches/{api.identify(2).json()['search_id']}/reviews", json={"verdict": "confirmed"})
    other_ref = api.items("/audit")[0]["subject_ref"]
    route_commands_to(api)
    file = tmp_path / "ada.zip"
    assert CliRunner().invoke(app, ["gallery", "export", "ada", str(file)]).exit_code == 0
    with zipfile.ZipFile(file) as archive:
        text, walk = archive.read("person.json").decode(), np.load(io.BytesIO(archive.read(f"walks/{walk_id}.npz")))
    person = json.loads(text)
    assert (person["name"], person["walks"][0]["consent"], file.stat().st_mode & 0o077) == ("Ada", "form 7", 0)
    assert [row["action"] for row in person["audit"]] == ["export_subject", "identify", "identify", "enrol"]
    assert (walk["masks"].shape, walk["embedding_stand-in"].size) == ((60, 64, 44), 4 * 48)
    assert not any(marker in text for marker in ("secret-bo", "Secret", other_ref, other_walk_id))
    assert api.get(f"{PEOPLE}/ada/export", headers=api.key("desk", "enrol")).status_code == 403

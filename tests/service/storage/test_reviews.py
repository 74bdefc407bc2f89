"""Reviews by several keys, and the listing, retention and export of sightings. Every walk is synthetic."""

import csv
import io
import json
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.gallery.storage import catalog, schema
from gaitdef.service.storage import audit, sightings
from gaitdef.service.storage.people import stream_archive
from gaitdef.service.streams.workers import erase_expired_records

SUBJECTS = "/galleries/default/subjects"


on_both_databases = pytest.mark.parametrize("api", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def api(request, start_service):
    is_postgres = getattr(request, "param", None) == "postgres"
    api = start_service(database_url=request.getfixturevalue("postgres").new_database() if is_postgres else None)
    api.enrol("ada", 1), api.enrol("bo", 2)
    return api


def make_match(api, subject="ada", timestamp=1000.0):
    """Returns a camera's match of `subject`, with everyone else as a runner-up."""
    with api.service.database.read() as db:
        gallery_id = catalog.get_state(db, "default").id
        names = sorted((item["subject"] for item in api.items(SUBJECTS)), key=subject.__ne__)
        refs = [catalog.get_subject_id(db, gallery_id, name) for name in names]
    search_id = schema.generate_id()
    details = {"camera": "door", "candidates": [{"subject_ref": ref, "distance": 1} for ref in refs]}
    ids = {"id": search_id, "search_id": search_id, "subject_ref": refs[0]}
    search = audit.Event("identify", "(service)", "match", "default", source="door", details=details, **ids)
    box = {"seconds": 0, "left": 0, "top": 0, "right": 1, "bottom": 1}
    scores = {"false_match_probability": 0.001, "false_match_target": 0.01, "extrapolated": False}
    return sightings.Match(
        search, {"job": None, "camera": "door", "start": 0, "end": 1, "at": timestamp, "box": box, **scores}
    )


def store_matches(api, *matches):
    with api.service.database.write() as db:
        sightings.store_matches(db, catalog.get_state(db, "default").id, matches)
    return [match.search.id for match in matches]


def post_review(api, search_id, verdict, headers=None, **fields):
    return api.post(f"/searches/{search_id}/reviews", json={"verdict": verdict, **fields}, headers=headers)


def get_verdicts(api, search_id):
    """Returns the search's verdict and reviews, after checking that every route and the filter agree on them."""
    search = api.get(f"/searches/{search_id}").json()
    [sighting] = api.items("/sightings", search_id=search_id, verdict=search["verdict"] or "unreviewed")
    [row] = api.items("/audit", search_id=search_id, action="identify")
    assert all((item["verdict"], item["reviews"]) == (search["verdict"], search["reviews"]) for item in (sighting, row))
    return search["verdict"], [(review["verdict"], review["subject"], review["key"]) for review in search["reviews"]]


def test_a_review_by_another_key_is_replaced_only_by_naming_it(api):
    [search_id] = store_matches(api, make_match(api))
    first, second = api.key("first", "identify"), api.key("second", "identify")
    review_id = post_review(api, search_id, "confirmed", first, replaces=None).json()["id"]
    for headers, fields in ((second, {}), (second, {"replaces": None}), (first, {"replaces": "stale"})):
        refusal = post_review(api, search_id, "rejected", headers, **fields)
        assert (refusal.status_code, refusal.json()["code"]) == (409, "review_conflict")
        assert "first has confirmed" in refusal.json()["detail"]
    assert post_review(api, search_id, "confirmed", second, replaces=None).json()["id"] == review_id
    assert get_verdicts(api, search_id) == ("confirmed", [("confirmed", "ada", "first")])
    post_review(api, search_id, "rejected", second, replaces=review_id).raise_for_status()
    assert get_verdicts(api, search_id) == ("rejected", [("rejected", "ada", "second")])
    assert api.delete(f"/searches/{search_id}/reviews/{review_id}").json()["code"] == "review_conflict"


@on_both_databases
def test_one_of_two_concurrent_reviews_is_refused(api):
    search_ids = store_matches(api, *(make_match(api) for _ in range(5)))
    with ThreadPoolExecutor(2) as pool:
        for search_id in search_ids:
            replies = [
                pool.submit(post_review, api, search_id, verdict, replaces=None)
                for verdict in ("confirmed", "rejected")
            ]
            assert sorted(reply.result().status_code for reply in replies) == [201, 409]


@on_both_databases
def test_a_withdrawn_review_leaves_the_search_unreviewed(api):
    search_id, other_id = store_matches(api, make_match(api), make_match(api))
    review_id = post_review(api, search_id, "confirmed", subject="bo").json()["id"]
    assert get_verdicts(api, search_id)[0] == "rejected"  # the search named ada
    assert [item["search_id"] for item in api.items("/sightings", verdict="unreviewed")] == [other_id]
    path = f"/searches/{search_id}/reviews/{review_id}"
    assert api.delete(path, headers=api.key("yard", "admin", ["yard"])).status_code == 404
    assert api.delete(f"/searches/{other_id}/reviews/{review_id}").json()["code"] == "review_not_found"
    assert [api.delete(path).status_code for _ in range(2)] == [204, 204]
    assert get_verdicts(api, search_id) == (None, [])
    assert [row["outcome"] for row in api.items("/audit", action="review")] == ["withdrawn", "confirmed"]


@pytest.mark.parametrize(("source", "target"), [("ada", "bo"), ("bo", "ada")])
def test_a_merge_leaves_one_review_of_the_merged_person(api, source, target):
    search_ids = store_matches(api, make_match(api), make_match(api))
    for search_id in search_ids:
        post_review(api, search_id, "confirmed", subject="ada"), post_review(api, search_id, "rejected", subject="bo")
    api.post(f"{SUBJECTS}/{source}/merge", json={"into": target})
    assert get_verdicts(api, search_ids[0]) == ("confirmed", [("confirmed", target, "(environment)")])
    post_review(api, search_ids[0], "rejected").raise_for_status()
    assert get_verdicts(api, search_ids[0]) == ("rejected", [("rejected", target, "(environment)")])
    [review] = api.get(f"/searches/{search_ids[1]}").json()["reviews"]
    api.delete(f"/searches/{search_ids[1]}/reviews/{review['id']}").raise_for_status()
    assert get_verdicts(api, search_ids[1]) == (None, [])


def test_a_search_shows_its_candidates_current_ids(api):
    search_id = api.identify(1).json()["search_id"]
    api.delete(f"{SUBJECTS}/ada"), api.post(f"{SUBJECTS}/bo/id", json={"subject": "emp-2"})
    assert [item["subject"] for item in api.get(f"/searches/{search_id}").json()["candidates"]] == [None, "emp-2"]


def test_unsaved_matches_follow_a_merge_and_are_dropped_after_an_erasure(api):
    api.enrol("cy", 3)
    matches = [make_match(api, subject) for subject in ("ada", "ada", "cy")]
    api.post(f"{SUBJECTS}/ada/merge", json={"into": "bo"}), api.delete(f"{SUBJECTS}/cy")
    store_matches(api, *matches)
    assert [item["subject"] for item in api.items("/sightings")] == ["bo", "bo"]


@on_both_databases
def test_sightings_are_paged_in_order_of_time(api):
    times = [1_800_000_000.125, -5.5, 1_800_000_900.0, 1_800_000_000.125, 1e-5]
    search_ids = store_matches(api, *(make_match(api, timestamp=timestamp) for timestamp in times))
    listed_indices, query = [], {"limit": 1}
    while query.get("cursor", "") is not None:
        page = api.get("/sightings", params=query).raise_for_status().json()
        listed_indices += [search_ids.index(item["search_id"]) for item in page["items"]]
        query["cursor"] = page["next"]
    assert listed_indices == [2, 3, 0, 4, 1]


@on_both_databases
def test_the_audit_rows_of_an_expired_sighting_name_no_one(api, monkeypatch):
    search_id, erased_search_id = store_matches(api, make_match(api), make_match(api, "bo"))
    post_review(api, search_id, "confirmed")
    api.identify(1)
    refs = [row["subject_ref"] for row in api.items("/audit", action="enrol")]
    api.delete(f"{SUBJECTS}/bo")
    monkeypatch.setattr(api.service.settings, "sighting_days", 1e-9)
    erase_expired_records(api.service)
    rows = api.items("/audit", search_id=search_id) + api.items("/audit", search_id=erased_search_id)
    assert [(row["outcome"], row["subject"]) for row in rows] == [("confirmed", None), ("match", None), ("match", None)]
    assert not any(ref in json.dumps(rows) for ref in refs)
    assert [(row["action"], row["source"]) for row in api.items("/audit", subject="ada")] == [
        ("identify", None),
        ("enrol", None),
    ]
    assert post_review(api, search_id, "rejected").json()["code"] == "not_a_candidate"


@on_both_databases
def test_a_runner_up_is_not_given_the_match_of_another_person(api, route_commands_to):
    own_id, other_id = (api.identify(person).json()["search_id"] for person in (1, 2))
    post_review(api, other_id, "confirmed")
    query = {"subject": "ada", "action": "identify"}
    assert [(row["id"], row["relation"]) for row in api.items("/audit", **query)] == [
        (other_id, "candidate"),
        (own_id, "subject"),
    ]
    assert [row["id"] for row in api.items("/audit", **query, relation="subject")] == [own_id]
    route_commands_to(api)
    assert "candidate" in CliRunner().invoke(app, ["audit", "--subject", "ada"]).stdout
    assert "candidate" not in CliRunner().invoke(app, ["audit", "--subject", "ada", "--relation", "subject"]).stdout
    lines = io.StringIO(api.get("/audit.csv", params=query).text)
    assert [row["relation"] for row in csv.DictReader(lines)] == ["candidate", "subject"]
    person = json.loads(zipfile.ZipFile(io.BytesIO(api.get(f"{SUBJECTS}/ada/export").content)).read("person.json"))
    other_row, own_row = (row for row in person["audit"] if row["action"] == "identify")
    assert (own_row["outcome"], other_row["outcome"], other_row["verdict"], other_row["reviews"]) == (
        "match",
        "candidate",
        None,
        [],
    )
    assert list(other_row["details"]) == ["candidates"] and len(other_row["details"]["candidates"]) == 1


def test_the_memory_of_an_export_does_not_grow_with_the_audit_log(start_service, monkeypatch):
    (api := start_service()).enrol("ada", 1)
    monkeypatch.setattr(audit, "_PAGE_SIZE", 50)
    search, peaks = make_match(api).search, []
    for row_count in (200, 1800):
        with api.service.database.write() as db:
            audit.record_events(
                db, [audit.Event(**vars(search) | {"id": schema.generate_id()}) for _ in range(row_count)]
            )
        tracemalloc.start()
        try:
            chunks = list(stream_archive(api.service.database, "default", "ada"))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert len(json.loads(zipfile.ZipFile(io.BytesIO(b"".join(chunks))).read("person.json"))["audit"]) == 2001
    assert peaks[1] < 2 * peaks[0]

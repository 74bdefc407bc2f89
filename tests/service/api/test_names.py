"""Names that consist only of dots, which HTTP clients treat as relative path segments."""

from contextlib import closing

import pytest

from gaitdef.client import Refused
from gaitdef.client.calls import build_path
from gaitdef.gallery.storage import store
from gaitdef.gallery.storage.database import Database
from gaitdef.service.storage import keys
from harness.schemas import downgrade_schema
from tests.gallery.storage.test_store import build_walk


@pytest.mark.parametrize("name", [".", "..", "..."])
def test_dot_only_names_are_refused_on_every_route(api, name):
    escaped = name.replace(".", "%2E")
    replies = [
        api.enrol(escaped, 1),
        api.enrol("ada", 1, gallery=escaped),
        api.enrol("ada", 1, source=name),
        api.put(f"/galleries/{escaped}", json={}),
        api.post("/keys", json={"name": name}),
        api.post("/keys", json={"name": "desk", "galleries": [name]}),
    ]
    assert [reply.json()["code"] for reply in replies] == ["invalid_request"] * len(replies)
    with pytest.raises(Refused, match="dots alone"):
        build_path("galleries", "default", "subjects", name)
    assert api.enrol(f"a{name}", 1).status_code == 201


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_stored_dot_only_names_are_renamed_by_the_upgrade(start_service, tmp_path, request, backend):
    url = f"sqlite:///{tmp_path}/old.db" if backend == "sqlite" else request.getfixturevalue("postgres").new_database()
    with closing(Database(url)) as database, database.write() as db:
        for index, (gallery, subject) in enumerate([("g", ".."), ("g", "_.."), ("g", "ada"), (".", "bo")]):
            store.enrol_walks(db, gallery, subject, build_walk(index), f"Person {index}")
        secret = keys.create_key(db, keys.Key("..", "enrol", [".", "g"]), "test")
        downgrade_schema(db, "0005")
    api = start_service(database_url=url)

    def get_subject_names(gallery, **headers):
        return {
            item["subject"]: item["name"]
            for item in api.get(f"/galleries/{gallery}/subjects", headers=headers).json()["items"]
        }

    assert get_subject_names("g") == {"__..": "Person 0", "_..": "Person 1", "ada": "Person 2"}
    assert get_subject_names("_.", Authorization=f"Bearer {secret}") == {"bo": "Person 3"}
    assert api.delete("/galleries/g/subjects/__..").status_code == api.delete("/keys/_..").status_code == 204
    assert set(get_subject_names("g")) == {"_..", "ada"}

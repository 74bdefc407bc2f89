import itertools
import multiprocessing
import random
import re
import sqlite3
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.errors import GalleryError, NotFound
from gaitdef.gallery.index.replica import IndexReplicas
from gaitdef.gallery.index.sketch import SKETCH_FORMAT, compute_sketches
from gaitdef.gallery.storage import catalog, schema, store, vectors
from gaitdef.gallery.storage.database import Database
from gaitdef.gallery.storage.schema import galleries
from gaitdef.service.storage.backup import copy_database
from gaitdef.service.storage.schema import metadata
from harness.schemas import downgrade_schema

SHAPE = (2, 4)


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return f"sqlite:///{tmp_path}/gaitdef.db"


@pytest.fixture
def any_database(url):
    with closing(Database(url, connections=4)) as database:
        yield database


@pytest.fixture
def large_gallery(monkeypatch):
    """Every gallery counts as large, and two versions make a pack."""
    monkeypatch.setattr("gaitdef.gallery.index.nearest.HELD_BYTES", 0)
    monkeypatch.setattr(vectors, "PACK_SPAN", 2)


def build_walk(number, embedding=None, **details):
    reference = Reference(np.full(SHAPE, number, np.float32) if embedding is None else embedding, 1.1, 0.5)
    fields = {"masks": b"masks", "digest": str(number), "frames": 40, "fingerprint": "m", "reference": reference}
    return store.NewWalk(**{**fields, **details})


def search_origin(database, replicas, gallery="g"):
    """Each person's distance from the origin, which is twice the least of their walks' numbers."""
    with database.read() as db:
        search = replicas.get_index(db, catalog.get_state(db, gallery)).search(np.zeros(SHAPE, np.float32))
        names = catalog.find_people(db, [person.subject_id for person in search.neighbours])
    return {names[person.subject_id][0]: person.distance for person in search.neighbours}, search.walks


ACTIONS = ["enrol"] * 5 + ["search"] * 3 + ["erase walk", "erase subject", "erase gallery", "expire", "fail"]
ACTIONS += ["restart", "pack"] * 2
step_strategy = st.tuples(st.sampled_from(ACTIONS), st.sampled_from("gh"), st.sampled_from("abc"), st.integers(0, 3))


@pytest.mark.parametrize("size", ["small", "large"])
@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(history=st.lists(step_strategy, min_size=25, max_size=60))
def test_every_replica_matches_a_reference_dictionary_after_any_history(any_database, request, size, history):
    if size == "large":
        request.getfixturevalue("large_gallery")
    database = any_database
    expected_walks = {}  # (gallery, subject, number) to walk id; a walk expires at the time equal to its number
    replicas = [IndexReplicas("m", SHAPE), IndexReplicas("m", SHAPE)]

    def remove_expected(is_removed):
        for key in [key for key in expected_walks if is_removed(key)]:
            del expected_walks[key]

    def check_replica(replica, gallery):
        gallery_keys = sorted((key for key in expected_walks if key[0] == gallery), reverse=True)
        with database.write() as db:
            store.set_gallery(db, gallery)
        assert search_origin(database, replica, gallery) == (
            {subject: 2 * n for _, subject, n in gallery_keys},
            len(gallery_keys),
        )
        with database.read() as db:
            subject_rows = catalog.list_subjects(db, catalog.get_state(db, gallery).id, 0, 10)
        assert {row["subject"] for row in subject_rows} == {subject for _, subject, _ in gallery_keys}

    def apply_action(db, action, gallery, subject, number):
        key = gallery, subject, number
        if action == "enrol":
            stored, is_new, _ = store.enrol_walks(db, gallery, subject, build_walk(number, expires_at=number))
            assert is_new == (key not in expected_walks)
            assert expected_walks.setdefault(key, stored.walk_id) == stored.walk_id
        elif action == "erase walk":
            store.erase_subject(db, gallery, subject, expected_walks.pop(key, "no such id"))
        elif action == "erase subject":
            remove_expected(lambda stored_key: stored_key[:2] == key[:2])
            store.erase_subject(db, gallery, subject)
        elif action == "erase gallery":
            remove_expected(lambda stored_key: stored_key[0] == gallery)
            store.erase_gallery(db, gallery)
        elif action == "expire":
            remove_expected(lambda stored_key: stored_key[0] == gallery and stored_key[2] <= number)
            store.erase_expired(db, gallery, now=number)
        elif action == "fail":
            store.enrol_walks(db, gallery, subject, build_walk(number))
            raise catalog.create_walk_not_found()
        elif action == "restart":
            replicas[number % 2] = IndexReplicas("m", SHAPE)

    with database.write() as db:
        db.execute(galleries.delete())
    for action, gallery, subject, number in history:
        with suppress(NotFound), database.write() as db:
            apply_action(db, action, gallery, subject, number)
        if action == "search":
            check_replica(replicas[number % 2], gallery)
        elif action == "pack":  # from an index that may be stale
            replicas[number % 2].store_packs(database)
    for replica, gallery in itertools.product([*replicas, IndexReplicas("m", SHAPE)], "gh"):
        check_replica(replica, gallery)


def test_a_gallery_longer_than_one_page_loads_completely(any_database):
    with any_database.write() as db:
        for number in range(300):
            store.enrol_walks(db, "g", "a", build_walk(300 - number))
    assert search_origin(any_database, IndexReplicas("m", SHAPE)) == ({"a": 2}, 300)


def test_a_large_gallery_starts_from_its_packs_and_reads_no_embedding(any_database, large_gallery, monkeypatch):
    first = IndexReplicas("m", SHAPE)
    with any_database.write() as db:
        for number in range(40):
            store.enrol_walks(db, "g", f"p{number}", build_walk(number))
    expected = search_origin(any_database, first)
    while first.store_packs(any_database):
        pass
    monkeypatch.setattr("gaitdef.gallery.index.nearest.Index.add", lambda *_: pytest.fail("read the embeddings"))
    assert search_origin(any_database, IndexReplicas("m", SHAPE)) == expected


def test_packs_of_the_first_recipe_are_dropped_by_the_upgrade_and_never_read(any_database, url, large_gallery):
    def write_as_an_earlier_release():
        row = {"number": 0, "fingerprint": "m", "owners": "nobody nothing", "sketches": bytes(520)}
        with any_database.write() as db:
            db.execute(schema.packs.insert(), row | {"gallery_id": db.scalar(sa.select(schema.galleries.c.id))})

    with any_database.write() as db:
        for number, subject in enumerate("ab"):
            store.enrol_walks(db, "g", subject, build_walk(number))
        downgrade_schema(db, "0003")
    write_as_an_earlier_release()
    Database(url).close()
    write_as_an_earlier_release()  # the same key, so the first is gone
    assert search_origin(any_database, IndexReplicas("m", SHAPE)) == ({"a": 0, "b": 2}, 2)


def test_an_erased_sketch_is_wiped_from_disk_and_a_stale_replica_does_not_rewrite_it(database, large_gallery, tmp_path):
    def find_sketches_on_disk():
        assert database.wipe_deleted_data()
        content = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        return [compute_sketches(embedding[None]).tobytes() in content for embedding in embeddings]

    embeddings, stale_replicas = (
        np.float32(np.random.default_rng(0).integers(99, size=(2, *SHAPE))),
        IndexReplicas("m", SHAPE),
    )
    with database.write() as db:
        for number, subject in enumerate("ab"):
            store.enrol_walks(db, "g", subject, build_walk(number, embedding=embeddings[number]))
    search_origin(database, stale_replicas)
    stale_replicas.store_packs(database)
    assert find_sketches_on_disk() == [True, True]
    with database.write() as db:
        state = catalog.get_state(db, "g")
        stale_index = stale_replicas.get_index(db, state)
        store.erase_subject(db, "g", "a")
    assert find_sketches_on_disk() == [False, False]
    with database.write() as db:
        vectors.save_pack(db, state.id, f"m/{SKETCH_FORMAT}", 0, lambda ids: stale_index.get_sketches(ids).tobytes())
    assert find_sketches_on_disk() == [False, True]


def test_concurrent_writes_are_all_indexed_in_order(any_database):
    replicas = IndexReplicas("m", SHAPE)

    def list_indexed_walks():
        with any_database.read() as db:
            return replicas.get_index(db, catalog.get_state(db, "g")).list_walks()

    def enrol_then_erase(number):
        with any_database.write() as db:
            stored, *_ = store.enrol_walks(db, "g", f"p{number}", build_walk(number))
        assert (stored.subject_id, stored.walk_id) in list_indexed_walks()
        with any_database.write() as db:
            store.erase_subject(db, "g", f"p{number}")
        assert (stored.subject_id, stored.walk_id) not in list_indexed_walks()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(enrol_then_erase, range(60)))
    assert search_origin(any_database, replicas) == ({}, 0)


def test_an_index_is_rebuilt_when_its_database_is_rolled_back(database, tmp_path):
    replicas = IndexReplicas("m", SHAPE)
    with database.write() as db:
        store.enrol_walks(db, "g", "a", build_walk(1))
    copy_database(database.path, tmp_path / "earlier.db")
    with database.write() as db:
        store.enrol_walks(db, "g", "b", build_walk(2))
        store.erase_subject(db, "g", "a")
    assert search_origin(database, replicas) == ({"b": 4}, 1)
    with closing(Database(f"sqlite:///{tmp_path}/earlier.db")) as earlier_database:
        assert search_origin(earlier_database, replicas) == ({"a": 2}, 1)


def test_after_a_full_vacuum_postgres_has_nothing_erased_in_its_tables_or_statistics(postgres):
    with closing(Database(postgres.new_database())) as database, database.read() as outer_db:
        with database.write() as db:
            for number in range(20):
                marker = f"MARK{number:02}"
                store.enrol_walks(
                    db, "g", marker, build_walk(number, masks=marker.encode(), consent=marker), name=marker
                )
        outer_db.exec_driver_sql("ANALYZE")
        assert "MARK" not in str(outer_db.exec_driver_sql("SELECT pg_stats::text FROM pg_stats").all())
        with database.write() as db:
            for number in range(1, 20):
                store.erase_subject(db, "g", f"MARK{number:02}")
        outer_db.exec_driver_sql("VACUUM FULL subjects, templates, embeddings, packs")
        outer_db.exec_driver_sql("CHECKPOINT")
        oid = outer_db.exec_driver_sql("SELECT oid FROM pg_database WHERE datname = current_database()").scalar()
    content = b"".join(file.read_bytes() for file in (postgres.directory / f"data/base/{oid}").iterdir())
    assert set(re.findall(rb"MARK\d\d", content)) == {b"MARK00"}


def test_a_write_inside_a_read_reuses_the_connection_and_can_be_rolled_back(url):
    with closing(Database(url, connections=1)) as database, database.read() as outer_db:
        assert catalog.list_states(outer_db) == []
        with database.write() as db:
            store.set_gallery(db, "kept")
        with suppress(NotFound), database.write() as db:
            store.set_gallery(db, "undone")
            raise catalog.create_walk_not_found()
        assert [state.name for state in catalog.list_states(outer_db)] == ["kept"]


def test_processes_can_start_and_migrate_concurrently(url):
    context = multiprocessing.get_context("spawn")
    together = context.Barrier(3)
    code = "from gaitdef.gallery.storage.database import Database; together.wait(); Database(url)"
    processes = [context.Process(target=exec, args=(code, {"together": together, "url": url})) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]


@pytest.mark.parametrize(
    "invalid_url", ["mysql://u:hunter2@host/db", "postgresql://u:hunter2@host:port/db", "sqlite://", "x"]
)
def test_a_url_that_cannot_be_used_is_refused_without_being_quoted(invalid_url):
    with pytest.raises(GalleryError, match="should look like") as error_info:
        Database(invalid_url)
    assert "hunter2" not in "".join(traceback.format_exception(error_info.value))


def test_nothing_erased_survives_in_the_files_however_pages_were_rebalanced(database, tmp_path):
    rng, kept = random.Random(0), []
    with database.write() as db:
        for number in range(1500):
            marker = f"MARK{rng.getrandbits(64):016x}"
            text = marker + "x" * rng.randrange(60)
            store.enrol_walks(db, "g", marker, build_walk(number, masks=text.encode() * 9, consent=text), name=text)
            kept.append(marker)
            if rng.random() < 0.3:
                store.erase_subject(db, "g", kept.pop(rng.randrange(len(kept))))
        while len(kept) > 400:
            store.erase_subject(db, "g", kept.pop(rng.randrange(len(kept))))
    assert database.wipe_deleted_data()
    content = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert set(re.findall(rb"MARK[0-9a-f]{16}", content)) == {marker.encode() for marker in kept}


def test_scrub_returns_false_while_a_reader_blocks_it(database):
    with closing(sqlite3.connect(database.path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM walks").fetchall()
        with database.write() as db:
            store.set_gallery(db, "g")
        assert not database.wipe_deleted_data()
    assert database.wipe_deleted_data()


def test_the_migrations_build_the_schema(any_database):
    with any_database.read() as db:
        assert compare_metadata(MigrationContext.configure(db), metadata) == []


def test_a_database_from_a_later_release_is_refused(any_database, url):
    with any_database.write() as db:
        db.exec_driver_sql("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(GalleryError, match="newer gaitdef"):
        Database(url)


def test_a_backup_holds_what_was_committed_and_never_overwrites(database, tmp_path):
    copy = tmp_path / "copy.db"
    with database.write() as db:
        store.enrol_walks(db, "g", "a", build_walk(1))
    with database.write() as db:
        store.enrol_walks(db, "g", "b", build_walk(2))
        copy_database(database.path, copy)
    assert copy.stat().st_mode & 0o777 == 0o600
    with closing(Database(f"sqlite:///{copy}")) as restored:
        assert search_origin(restored, IndexReplicas("m", SHAPE)) == ({"a": 2}, 1)
    with pytest.raises(GalleryError, match="never overwritten"):
        copy_database(copy, database.path)


def test_a_truncated_backup_is_not_restored(database, tmp_path):
    copy_database(database.path, tmp_path / "copy.db")
    (tmp_path / "cut.db").write_bytes((tmp_path / "copy.db").read_bytes()[:20_000])
    initial_paths = set(tmp_path.iterdir())
    with pytest.raises(GalleryError, match="valid gaitdef database"):
        copy_database(tmp_path / "cut.db", tmp_path / "restored.db")
    assert set(tmp_path.iterdir()) == initial_paths

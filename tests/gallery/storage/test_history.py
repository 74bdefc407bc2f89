"""Random sequences of changes, backups and restores, compared with a log that is replayed over plain dictionaries."""

import copy
import itertools
import random
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import sqlalchemy as sa

from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.storage import database, store
from gaitdef.gallery.storage.database import Database, build_sqlite_url
from gaitdef.gallery.storage.encryption import KEY_FILE_NAME, KeyFile, MasterKeys
from gaitdef.gallery.storage.schema import galleries, subjects, walks
from gaitdef.service.storage.backup import copy_database, replace_database

WEIGHTS = {"enrol": 14, "merge": 3, "change_id": 3, "erase_walk": 2, "erase_subject": 2, "erase_gallery": 0.5}
WEIGHTS |= {"back_up": 3, "restore": 2}


def apply_change(people, action, key, argument=None):
    """Applies one logged change to `people`, which maps (gallery, subject) to a set of walk digests."""
    digests = people.pop(key, set())
    if action == "move":
        key, digests = argument, digests | people.get(argument, set())
    elif action == "erase_walk":
        digests = digests - {argument}
    if digests and action != "erase_subject":
        people[key] = digests


class Simulation:
    def __init__(self, directory, seed):
        self.path, self.random = directory / "gaitdef.db", random.Random(seed)
        self.people, self.log, self.backups = {}, [], []
        self.erased_walk_ids, self.enrolled_keys, self.vacated_keys = set(), [], []
        self.counter = itertools.count()
        self.open_database()

    def open_database(self):
        master_keys = MasterKeys([KeyFile(self.path.with_name(KEY_FILE_NAME))])
        self.database = Database(build_sqlite_url(self.path), master_keys=master_keys)

    def close(self):
        self.database.close()

    def read_walks(self):
        query = sa.select(walks, galleries.c.name, subjects.c.subject).join_from(walks, subjects)
        with self.database.read() as db:
            return db.execute(query.join(galleries, galleries.c.id == walks.c.gallery_id)).all()

    def record_change(self, *change):
        self.log.append(change)
        apply_change(self.people, *change)

    def run_step(self):
        """Takes one random action. Returns its name, or None if the state does not allow it."""
        [action] = self.random.choices(list(WEIGHTS), WEIGHTS.values())
        if action == "back_up":
            copy_database(self.path, path := self.path.with_name(f"{len(self.backups)}.db"))
            self.backups.append((path, copy.deepcopy(self.people), len(self.log), self.read_walks()))
        elif action == "restore" and self.backups:
            self.restore_backup(*self.random.choice(self.backups))
        elif action == "enrol":
            self.enrol_walk()
        elif action != "restore" and self.people:
            rows = self.read_walks()
            with self.database.write() as db:
                self.change_subject(db, action, self.random.choice(sorted(self.people)), rows)
        else:
            return None
        return action

    def enrol_walk(self):
        """Enrols under a new id, or under an old one, which may be in use, erased, vacated or dropped by a restore."""
        key = (self.random.choice("ggh"), f"id-{next(self.counter)}")
        if self.enrolled_keys and self.random.random() < 0.6:
            key = self.random.choice(self.enrolled_keys)
        self.enrolled_keys.append(key)
        self.vacated_keys = [vacated for vacated in self.vacated_keys if vacated != key]
        digest, reference = str(self.random.randrange(4)), Reference(np.ones((1, 1), np.float32), 1, 1)
        with self.database.write() as db:
            store.enrol_walks(
                db, *key, store.NewWalk(masks=b"", digest=digest, frames=1, fingerprint="m", reference=reference)
            )
        self.people[key] = self.people.get(key, set()) | {digest}

    def change_subject(self, db, action, key, rows):
        gallery, subject = key
        rows = [row for row in rows if row.name == gallery]
        own_rows = sorted((row for row in rows if row.subject == subject), key=lambda row: row.digest)
        if action == "erase_gallery":
            store.erase_gallery(db, gallery)
            self.record_change("erase_gallery", None, rows[0].gallery_id)
            self.record_erasures(rows)
        elif action == "erase_subject":
            store.erase_subject(db, gallery, subject)
            self.record_erasures(own_rows)
        elif action == "erase_walk":
            store.erase_subject(db, gallery, subject, (row := self.random.choice(own_rows)).id)
            self.erased_walk_ids.add(row.id)
            self.record_change("erase_walk" if len(own_rows) > 1 else "erase_subject", key, row.digest)
        elif action == "change_id":
            reusable = [vacated for vacated in self.vacated_keys if vacated[0] == gallery]
            new_key = self.random.choice([*reusable, (gallery, f"id-{next(self.counter)}")])
            store.change_id(db, gallery, subject, new_key[1])
            self.record_change("move", key, new_key)
            self.vacated_keys = [vacated for vacated in self.vacated_keys if vacated != new_key] + [key]
            self.enrolled_keys.append(new_key)
        elif targets := sorted({row.subject for row in rows} - {subject}):
            store.merge_subjects(db, gallery, subject, target := self.random.choice(targets))
            self.record_change("move", key, (gallery, target))

    def record_erasures(self, rows):
        self.erased_walk_ids.update(row.id for row in rows)
        for row in rows:
            self.record_change("erase_subject", (row.name, row.subject))

    def restore_backup(self, path, people, log_length, rows):
        self.close()
        replace_database(path, self.path)
        self.open_database()
        erased_ids = {change[2] for change in self.log if change[0] == "erase_gallery"}
        erased_names = {row.name for row in rows if row.gallery_id in erased_ids}
        self.people = {key: digests for key, digests in people.items() if key[0] not in erased_names}
        for change in self.log[log_length:]:
            apply_change(self.people, *change)


@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_revives_an_erased_person_or_loses_another(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(database, "RESERVE_BYTES", 1)
    action_counts = Counter()
    with closing(Simulation(tmp_path, seed)) as simulation:
        while action_counts["restore"] < 6:
            action_counts[simulation.run_step()] += 1
            rows = simulation.read_walks()
            assert simulation.erased_walk_ids.isdisjoint(row.id for row in rows)
            assert sorted((row.name, row.subject, row.digest) for row in rows) == sorted(
                (*key, digest) for key, digests in simulation.people.items() for digest in digests
            )

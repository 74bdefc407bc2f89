"""The local record of which recordings have been searched. It holds hashes only, since a path can name a person."""

import hashlib
import os
import sqlite3
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

State = Literal["sent", "done", "failed"]

_RETENTION_DAYS = 90  # since a file was last listed
_LOCK_TIMEOUT_SECONDS = 60
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (stat_hash PRIMARY KEY, content_hash, listed_day) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS searches (content_hash PRIMARY KEY, state, idempotency_key, offset_seconds) WITHOUT ROWID;
"""


class Search(NamedTuple):
    state: State
    idempotency_key: str  # of its job
    offset_seconds: float  # at which the file begins in that job's recording


def hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def hash_stat(path: Path, stat: os.stat_result) -> str:
    return hash_value((str(path.absolute()), stat.st_size, stat.st_mtime_ns))


def hash_content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class SearchJournal:
    """A recording is known by its content, so a renamed or copied file is not searched again.

    Each content hash is cached under the file's path, size and modification time, so an unchanged file is read once.
    """

    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._db, self._today = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS), int(time.time() // 86_400)
        self._db.executescript(_SCHEMA)
        self._listed_hashes: list[str] = []  # whose `listed_day` is out of date

    def find_content_hash(self, stat_hash: str) -> str | None:
        query = "SELECT content_hash, listed_day FROM files WHERE stat_hash = ?"
        content_hash, listed_day = self._db.execute(query, (stat_hash,)).fetchone() or (None, self._today)
        if listed_day != self._today:
            self._listed_hashes.append(stat_hash)
        return content_hash

    def add_file(self, stat_hash: str, content_hash: str) -> None:
        with self._db:
            self._db.execute("REPLACE INTO files VALUES (?, ?, ?)", (stat_hash, content_hash, self._today))

    def find_search(self, content_hash: str) -> Search | None:
        row = self._db.execute("SELECT * FROM searches WHERE content_hash = ?", (content_hash,)).fetchone()
        return Search(*row[1:]) if row else None

    def save_searches(self, searches_by_hash: Mapping[str, Search]) -> None:
        rows = [(content_hash, *search) for content_hash, search in searches_by_hash.items()]
        with self._db:
            self._db.executemany("REPLACE INTO searches VALUES (?, ?, ?, ?)", rows)

    def prune(self) -> None:
        """Forgets the files that the recorder deleted long ago. Call it after a whole directory has been listed."""
        with self._db:
            rows = [(self._today, stat_hash) for stat_hash in self._listed_hashes]
            self._db.executemany("UPDATE files SET listed_day = ? WHERE stat_hash = ?", rows)
            if self._db.execute("DELETE FROM files WHERE listed_day < ?", (self._today - _RETENTION_DAYS,)).rowcount:
                self._db.execute("DELETE FROM searches WHERE content_hash NOT IN (SELECT content_hash FROM files)")

    def close(self) -> None:
        self._db.close()

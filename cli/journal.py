"""The local record of what `gaitdef enroll-tree` has uploaded, and the state of those uploads at the service."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from gaitdef.cli.output import CommandError
from gaitdef.client import Client, NotFound

_ID_BATCH_SIZE = 100
_TIME_ADAPTER = TypeAdapter(datetime | None)


def compute_content_hash(parts: Iterable[tuple[str, bytes]]) -> str:
    """Hash the files' contents alone, so that touching, copying or moving them does not change the hash."""
    return _hash_text("".join(hashlib.sha256(content).hexdigest() for _, content in parts))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class UploadRecord(NamedTuple):
    fps: str
    walk_ids: list[str]  # a video gives one for each pass


class Journal:
    """A file with a line for each upload. Subject ids are hashed and paths left out, since both can name people."""

    def __init__(self, directory: Path, gallery_identity: str) -> None:
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(exist_ok=True)
        self._salt, self._path = gallery_identity, directory / _hash_text(gallery_identity)
        self._path.touch(mode=0o600)
        self._sent: dict[str, dict[str, UploadRecord]] = defaultdict(dict)
        self._subjects_by_hash: dict[str, set[str]] = defaultdict(
            set
        )  # by content hash, the keys of `_sent` that have it
        self.old_marks: set[str] = set()
        for line in self._path.read_text(errors="replace").splitlines():
            match line.split():
                case [subject, content, fps, *walk_ids, "."]:  # a truncated line has no final "."
                    self._sent[subject][content] = UploadRecord(fps, walk_ids)
                    self._subjects_by_hash[content].add(subject)
                case [mark]:
                    self.old_marks.add(mark)

    def sent(self, subject: str) -> Mapping[str, UploadRecord]:
        """This subject's uploads by content hash, as they were when this run started."""
        return self._sent.get(_hash_text(self._salt + subject), {})

    def find_related(self, contents: Iterable[str]) -> list[Mapping[str, UploadRecord]]:
        """Returns all the uploads of each directory that has sent one of `contents`, whatever its name was then."""
        return [
            self._sent[key]
            for key in sorted({key for content in contents for key in self._subjects_by_hash.get(content, ())})
        ]

    def list_walk_ids(self) -> list[str]:
        return [walk_id for uploads in self._sent.values() for walk_id in _list_walk_ids(uploads.values())]

    def add(self, subject: str, content: str, sent: UploadRecord) -> None:
        with self._path.open("a") as file:
            file.write(f"\n{_hash_text(self._salt + subject)} {content} {sent.fps} {' '.join(sent.walk_ids)} .")


def _list_walk_ids(uploads: Iterable[UploadRecord]) -> list[str]:
    return [walk_id for upload in uploads for walk_id in upload.walk_ids]


@dataclass(frozen=True)
class DirectoryState:
    """The earlier uploads from one person's directory, as the service now has them."""

    subject: str  # the person's current id
    sent: Mapping[str, UploadRecord] = field(default_factory=dict)  # by content hash
    walks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the subject's, by walk id
    erased_ids: Collection[str] = ()
    is_erased: bool = False

    def get_skip_reason(self, content: str, option_values: Mapping[str, str]) -> str | None:
        """Returns None if the upload `content` is new or lost, or if `option_values` changes its options."""
        sent = self.sent.get(content)
        if self.is_erased or (sent and any(walk_id in self.erased_ids for walk_id in sent.walk_ids)):
            return "erased"
        if sent is None or option_values.get("fps", sent.fps) != sent.fps:
            return None
        is_current = all(
            walk_id in self.walks and _has_options(self.walks[walk_id], option_values) for walk_id in sent.walk_ids
        )
        return "enrolled" if is_current else None


class JournalTracer:
    """Queries the service for the state of each walk in `journal`, through erasures, merges and changes of id."""

    def __init__(self, client: Client, gallery: str, journal: Journal) -> None:
        self._client, self._gallery, self._journal = client, gallery, journal
        self._owners: dict[str, str] = {}
        self._erased_ids: set[str] = set()
        for walk_ids in batched(journal.list_walk_ids(), _ID_BATCH_SIZE, strict=False):
            reply = client.find_erased(walk_ids, gallery=gallery)
            self._owners |= reply["subjects"]
            self._erased_ids.update(reply["erased"])

    def trace_directory(self, subject: str, contents: Collection[str]) -> DirectoryState:
        """Returns the state of the directory that is named for `subject` and holds the uploads `contents`.

        The directory follows a change of id only while it holds a file that was enrolled from it, since its name alone
        may have passed to someone else.
        """
        own_uploads, related_uploads = self._journal.sent(subject), self._journal.find_related(contents)
        if not (own_uploads or related_uploads):
            return DirectoryState(subject)
        owners = self._find_owners(own_uploads[content] for content in contents if content in own_uploads)
        if len(owners) > 1:
            raise CommandError(
                f"The files of {subject} are enrolled as {' and '.join(sorted(owners))}. Give each person a directory.",
                "mixed_subjects",
            )
        [subject] = owners or [subject]
        walks = self._fetch_walks(subject)
        sent: dict[str, UploadRecord] = {}
        for uploads in related_uploads:
            if subject in self._find_owners(uploads.values()):
                sent |= uploads
        is_erased = not walks and any(
            self._erased_ids.intersection(_list_walk_ids(uploads.values())) and not self._find_owners(uploads.values())
            for uploads in (own_uploads, *related_uploads)
        )
        return DirectoryState(subject, sent | dict(own_uploads), walks, self._erased_ids, is_erased)

    def _find_owners(self, uploads: Iterable[UploadRecord]) -> set[str]:
        return {self._owners[walk_id] for walk_id in _list_walk_ids(uploads) if walk_id in self._owners}

    def _fetch_walks(self, subject: str) -> dict[str, Mapping[str, Any]]:
        try:
            return {walk["walk_id"]: walk for walk in self._client.list_walks(subject, gallery=self._gallery)}
        except NotFound as error:
            if error.code != "subject_not_found":
                raise
            return {}


def _has_options(walk: Mapping[str, Any], option_values: Mapping[str, str]) -> bool:
    """Whether the stored `walk` already has the options in `option_values`."""
    same_text = all(option_values.get(option, walk[option]) == walk[option] for option in ("consent", "source"))
    try:
        requested_expiry = _TIME_ADAPTER.validate_python(option_values.get("expires_at", walk["expires_at"]))
    except ValueError:
        return False  # the service will report the invalid `expires_at`
    return same_text and requested_expiry == _TIME_ADAPTER.validate_python(walk["expires_at"])

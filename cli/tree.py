"""A directory tree of walks, and the subject ids derived from its directory names."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gaitdef.cli.walks import FRAME_SUFFIXES
from gaitdef.model.decode.limits import check_bytes
from gaitdef.service.vocabulary import ID_PATTERN
from gaitdef.uploads import is_ignored_path


@dataclass(frozen=True)
class Person:
    subject: str
    name: str | None = None

    @classmethod
    def of(cls, directory: Path) -> Person:
        """Use the directory's name as the subject id if it is valid. Otherwise use it as the name, and derive an id."""
        if re.fullmatch(ID_PATTERN, directory.name):
            return cls(directory.name)
        name = unicodedata.normalize("NFC", directory.name.encode(errors="replace").decode())  # macOS stores NFD
        words = re.findall("[a-z0-9]+", unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower())
        # Append a hash, so that names which reduce to the same ASCII, such as Zoë and Zoe, get different ids.
        name_hash = hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", directory.name))).hexdigest()[:10]
        return cls(f"{'-'.join(words)[:100] or 'person'}-{name_hash}", name)


@dataclass(frozen=True)
class WalkPath:
    """One walk: a file, or a directory whose images are its frames."""

    person: Person
    path: Path

    def files(self) -> list[Path]:
        return list(filter(_is_frame, list_entries(self.path))) if self.path.is_dir() else [self.path]

    def compute_legacy_hash(self) -> str:
        """The hash that identifies this walk in an old-format journal (release 0.3.1 and earlier)."""
        files = [(file.name, (file_stat := file.stat()).st_size, file_stat.st_mtime_ns) for file in self.files()]
        fingerprint = ascii((self.person.subject, str(self.path.resolve()), files))
        return hashlib.sha256(fingerprint.encode()).hexdigest()[:32]

    def parts(self) -> list[tuple[str, bytes]]:
        files = self.files()
        check_bytes(sum(file.stat().st_size for file in files))
        return [(file.name.encode(errors="replace").decode(), file.read_bytes()) for file in files]


def list_entries(directory: Path) -> list[Path]:
    return sorted(entry for entry in directory.iterdir() if not is_ignored_path(entry.name))


def find_walks(directory: Path, person: Person, ancestors: tuple[Path, ...] = ()) -> Iterator[WalkPath]:
    if (resolved := directory.resolve()) in ancestors:  # a symbolic link to an ancestor, which would loop
        return
    children = list_entries(directory)
    if any(map(_is_frame, children)):
        yield WalkPath(person, directory)
    for entry in children:
        if entry.is_dir():
            yield from find_walks(entry, person, (*ancestors, resolved))
        elif not _is_frame(entry) and not entry.is_fifo():
            yield WalkPath(person, entry)


def _is_frame(path: Path) -> bool:
    return path.suffix.lower() in FRAME_SUFFIXES and path.is_file()

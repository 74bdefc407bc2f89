"""Which files make up an upload, and how large it may be.

The client, the commands and the service's decoders all apply these rules. The client's own distribution includes this
module, so it imports only the standard library.
"""

import os
from collections.abc import Iterator
from pathlib import Path

MAX_BYTES = 128 << 20
MAX_ENTRIES = 20_000  # macOS adds a hidden file for each real one
_METADATA_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


class UploadError(ValueError):
    """A path cannot be uploaded. `code` is the one that the service gives for the same cause."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code, self.detail = code, detail


def is_ignored_path(relative_path: str) -> bool:
    """Whether any component of `relative_path` is hidden, or is operating system metadata."""
    parts = relative_path.lower().replace("\\", "/").split("/")
    return any(part in _METADATA_NAMES or (part.startswith(".") and part not in (".", "..")) for part in parts)


def read_upload_files(path: str | os.PathLike[str]) -> list[tuple[str, bytes]]:
    """Return the name and content of the file `path`, or of each file under the directory `path`, sorted by name.

    Raises `UploadError` past `MAX_ENTRIES` or `MAX_BYTES`, before any file is read.
    """
    if not os.fspath(path):  # `Path("")` is the working directory
        raise UploadError("walk_missing", "The walk's path is an empty string. Give a file or a directory.")
    root = Path(path)
    paths_by_name, byte_count = dict[str, Path](), 0
    for name, file_path in _iter_files(root) if root.is_dir() else [(root.name, root)]:
        paths_by_name[name] = file_path
        if len(paths_by_name) > MAX_ENTRIES:
            raise UploadError("archive_too_large", f"There are over {MAX_ENTRIES:,} files. Send one walk's frames.")
        _check_byte_count(byte_count := byte_count + file_path.stat().st_size)
    if not paths_by_name:
        raise UploadError(
            "walk_missing",
            "The directory has no file to send. Hidden files and symbolic links in a directory are not sent.",
        )
    files, byte_count = [], 0
    for name, file_path in sorted(paths_by_name.items()):
        with file_path.open("rb") as file:  # a pipe reports no size, and a file may grow
            files.append((name, content := file.read(MAX_BYTES + 1 - byte_count)))
        _check_byte_count(byte_count := byte_count + len(content))
    return files


def _iter_files(directory: Path, prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Yield the relative name and path of each regular file. A symbolic link may lead anywhere, so none is followed."""
    with os.scandir(directory) as entries:
        for entry in entries:
            if is_ignored_path(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _iter_files(Path(entry), f"{prefix}{entry.name}/")
            elif entry.is_file(follow_symlinks=False):
                yield prefix + entry.name, Path(entry)


def _check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise UploadError(
            "upload_too_large", f"The upload is over {MAX_BYTES >> 20} MiB. Send a shorter or more compressed walk."
        )

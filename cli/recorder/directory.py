"""Searches the recordings under a directory that have not been searched yet."""

import os
import secrets
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from gaitdef.cli.connection import load_settings
from gaitdef.cli.output import CommandError
from gaitdef.cli.recorder.journal import Search, SearchJournal, State, hash_content, hash_stat, hash_value
from gaitdef.cli.recorder.search import Searcher, StartTime, print_note
from gaitdef.cli.recorder.start_times import (
    CLOCK_TOLERANCE_SECONDS,
    find_camera_glob,
    find_frigate_camera,
    parse_path_time,
)
from gaitdef.cli.recorder.videos import Header, join_segments, read_header
from gaitdef.client import Refused
from gaitdef.client.replies import JobItem
from gaitdef.uploads import is_ignored_path

_VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".asf", ".wmv", ".mpg", ".mpeg", ".ps"),
    *(".ts", ".mts", ".m2ts", ".dav", ".264", ".h264", ".265", ".h265", ".hevc", ".mjpg", ".mjpeg"),
}
_CAMERA_OPTIONS = ("source", "region", "line")
_SCOPE_OPTIONS = ("gallery", *_CAMERA_OPTIONS, "fps", "rotate", "pixel_aspect", "stream")  # each has its own journal
_TRANSIENT_ERRORS = {"internal_error", "key_revoked", "model_uncalibrated", "recording_missing"}  # not the file's fault
_MAX_SEGMENT_SECONDS, _MAX_JOINED_SECONDS, _MAX_JOINED_BYTES = 120, 900, 256 << 20
_MAX_DRIFT_SECONDS = 1.5  # between a segment's start time, which is in whole seconds, and the end of those before it


class Selection(NamedTuple):
    include_patterns: Sequence[str]
    since: datetime | None
    settle_seconds: float  # for which a file must be unchanged
    searches_again: bool


@dataclass(frozen=True)
class _Recording:
    path: Path
    size: int
    content_hash: str
    header: Header
    start: StartTime
    series: str
    search: Search | None  # of a run that ended before its job did


def search_directory(searcher: Searcher, directory: Path, selection: Selection) -> None:
    """Raises `CommandError` or `GaitdefError` on a failure that is not one file's."""
    settings = load_settings()
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    (journal_directory := settings.data_dir / "journals").mkdir(exist_ok=True)
    scope = hash_value([settings.url, *map(searcher.options.get, _SCOPE_OPTIONS)])
    lock_name = hash_value([scope, str(directory.resolve()), sorted(selection.include_patterns)])
    journal_path = journal_directory / f"search-{scope}.db"
    try:
        with (
            FileLock(journal_directory / f"search-{lock_name}.lock", blocking=False),
            closing(SearchJournal(journal_path)) as journal,
        ):
            _DirectorySearch(searcher, directory, selection, journal).run()
            journal.prune()
    except Timeout:
        print_note(directory, "An earlier run is still searching it, so this one has nothing to do.")
    except sqlite3.Error as error:
        raise CommandError(f"The record of searched files, {journal_path}, cannot be used: {error}.") from None


class _DirectorySearch:
    def __init__(self, searcher: Searcher, directory: Path, selection: Selection, journal: SearchJournal) -> None:
        self._searcher, self._directory, self._selection, self._journal = searcher, directory, selection, journal
        self._counts = Counter[str]()  # of files, by outcome
        self._content_hashes: set[str] = set()  # of the recordings that this run has taken up
        self._has_warned_of_zone = False

    def run(self) -> None:
        paths = list(self._list_videos())
        camera_globs = sorted({glob for path in paths if (glob := find_camera_glob(path.absolute()))})
        if len(camera_globs) > 1 and any(map(self._searcher.options.get, _CAMERA_OPTIONS)):
            raise CommandError(
                "It holds several cameras, but --source, --region and --line describe one. "
                f"Give --include {' or '.join(map(repr, camera_globs))}."
            )
        for group in _group_segments(self._read_recordings(paths), can_join=not self._searcher.options.get("fps")):
            self._search_group(group)
        summary = "; ".join(f"{count} {outcome}" for outcome, count in self._counts.items())
        print_note(self._directory, f"Files: {summary}." if summary else "It holds no file to search.")

    def _list_videos(self) -> Iterator[Path]:
        def report_error(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):  # the recorder has just deleted it
                self._searcher.report_error(error.filename, error.strerror)

        patterns = self._selection.include_patterns or ["*"]
        for parent, directory_names, file_names in os.walk(self._directory, onerror=report_error):
            directory_names[:] = [name for name in directory_names if not is_ignored_path(name)]
            for path in (Path(parent, name) for name in file_names if not is_ignored_path(name)):
                names = (path.name, path.relative_to(self._directory).as_posix(), path.absolute().as_posix())
                if not any(fnmatch(name, pattern) for name in names for pattern in patterns):
                    self._counts["not matched by --include"] += 1
                elif path.suffix.lower() in _VIDEO_SUFFIXES and path.is_file():
                    yield path
                else:
                    self._counts[f"ignored ({path.suffix.lower() or 'no suffix'})"] += 1

    def _read_recordings(self, paths: Iterable[Path]) -> Iterator[_Recording]:
        """Yields those that are to be searched, each series in order of time. A file is read only when it is next."""
        pending = []
        for path in paths:
            with suppress(FileNotFoundError):
                stat = path.stat()
                if outcome := self._find_earlier_outcome(self._journal.find_content_hash(hash_stat(path, stat))):
                    self._counts[outcome] += 1
                else:
                    pending.append((*self._get_order(path), path, stat))
        listed_at = time.time()
        for series, _, path, stat in sorted(pending):
            try:
                result = self._read_recording(path, stat, series, listed_at)
            except FileNotFoundError:
                result = "deleted meanwhile"
            except (CommandError, OSError) as error:
                self._searcher.report_error(path, error)
                result = "failed"
            if isinstance(result, str):
                self._counts[result] += 1
            else:
                yield result

    def _get_order(self, path: Path) -> tuple[str, datetime]:
        with suppress(CommandError):  # reported when the file is read
            if path_time := parse_path_time(path.absolute(), self._searcher.time_format):
                return path_time.series, path_time.time.replace(tzinfo=None)
        return str(path.absolute()), datetime.min

    def _read_recording(self, path: Path, stat: os.stat_result, series: str, listed_at: float) -> _Recording | str:
        """Returns the cause if `path` is to be skipped. `stat` is from before `listed_at`."""
        selection, stat_hash = self._selection, hash_stat(path, stat)
        if selection.since and stat.st_mtime < selection.since.timestamp():
            return "older than --since"
        time.sleep(max(min(stat.st_mtime, listed_at) + selection.settle_seconds - time.time(), 0))
        if hash_stat(path, path.stat()) != stat_hash:
            return "still being written"
        content_hash = self._journal.find_content_hash(stat_hash) or hash_content(path)
        self._journal.add_file(stat_hash, content_hash)
        if outcome := self._find_earlier_outcome(content_hash):
            return outcome
        if content_hash in self._content_hashes:
            return "identical to another"
        header = read_header(path, self._searcher.options.get("stream"))
        start = self._searcher.find_start_time(path, header)
        if start.time and selection.since and start.time.timestamp() + header.seconds < selection.since.timestamp():
            return "older than --since"
        is_too_late = start.time and start.time.timestamp() > stat.st_mtime + CLOCK_TOLERANCE_SECONDS
        if is_too_late and not self._has_warned_of_zone:
            print_note(path, "Its start time is after it was last written. Check --time-zone and the recorder's clock.")
            self._has_warned_of_zone = True
        self._content_hashes.add(content_hash)
        search = self._journal.find_search(content_hash)
        unfinished_search = search if search and search.state == "sent" else None
        return _Recording(path, stat.st_size, content_hash, header, start, series, unfinished_search)

    def _find_earlier_outcome(self, content_hash: str | None) -> str | None:
        """Returns None if the recording is to be searched."""
        search = self._journal.find_search(content_hash) if content_hash else None
        if not search or search.state == "sent" or self._selection.searches_again:
            return None
        return "searched before" if search.state == "done" else "failed before (--again retries them)"

    def _search_group(self, group: Sequence[_Recording]) -> None:
        """Searches `group` in one job, or finds the job to which an earlier run sent it."""
        searcher, first = self._searcher, group[0]
        if searcher.is_dry_run:
            for recording in group:
                searcher.add_planned_file(recording.path, recording.start, self._get_source(recording))
            self._counts["to search"] += len(group)
            return
        if first.search and (job := self._find_usable_job(first.search.idempotency_key)):
            searches = [recording.search or first.search for recording in group]
            return self._finish_job(group, searches, searcher.wait_for_job(job))
        if len(group) == 1:
            try:
                with first.path.open("rb") as file:
                    self._send_group(group, file, [0])
            except FileNotFoundError:
                self._counts["deleted meanwhile"] += 1
            return
        with tempfile.TemporaryFile(buffering=0) as joined_file:  # unlinked, so a kill leaves no footage behind
            if offsets := join_segments([recording.path for recording in group], joined_file):
                joined_file.name = first.path.name  # which becomes the job's `filename`
                return self._send_group(group, joined_file, offsets)
        for recording in group:
            self._search_group([recording])

    def _find_usable_job(self, idempotency_key: str) -> JobItem | None:
        job = next(iter(self._searcher.client.list_jobs(idempotency_key=idempotency_key)), None)
        return job if job and not _should_retry(job) else None

    def _send_group(self, group: Sequence[_Recording], file: BinaryIO, offsets: Sequence[float]) -> None:
        first, key = group[0], secrets.token_hex(16)
        self._save_searches(group, searches := [Search("sent", key, offset) for offset in offsets], "sent")
        joined_note = f" The next {len(group) - 1} files continue it, and are searched with it." * (len(group) > 1)
        print_note(first.path, first.start.describe() + joined_note)
        options = self._searcher.options.copy()
        options |= {"recorded_at": first.start.time, "source": self._get_source(first)}
        try:
            job = self._searcher.run_job(file, options, key)
        except Refused as error:
            if error.code == "invalid_request":  # an option, which every file would fail on
                raise
            self._searcher.report_error(first.path, error)
            self._save_searches(group, searches, "failed")
            self._counts["failed"] += len(group)
        else:
            self._finish_job(group, searches, job)

    def _finish_job(self, group: Sequence[_Recording], searches: Sequence[Search], job: JobItem) -> None:
        parts = [(recording.path, search.offset_seconds) for recording, search in zip(group, searches, strict=True)]
        self._searcher.report_job(job, parts)
        if not _should_retry(job):
            self._save_searches(group, searches, "done" if job["state"] == "done" else "failed")
        self._counts["searched" if job["state"] == "done" else "failed"] += len(group)

    def _save_searches(self, group: Sequence[_Recording], searches: Sequence[Search], state: State) -> None:
        pairs = zip(group, searches, strict=True)
        self._journal.save_searches({item.content_hash: search._replace(state=state) for item, search in pairs})

    def _get_source(self, recording: _Recording) -> str | None:
        return self._searcher.options.get("source") or find_frigate_camera(recording.path.absolute())


def _should_retry(job: JobItem) -> bool:
    return job["state"] == "cancelled" or bool(job["error"] and job["error"]["code"] in _TRANSIENT_ERRORS)


def _group_segments(recordings: Iterable[_Recording], *, can_join: bool) -> Iterator[list[_Recording]]:
    """Yields each run of short segments that continue one another, and every other recording on its own."""
    group: list[_Recording] = []
    for recording in recordings:
        if group and not (can_join and _is_continuation(group, recording)):
            yield group
            group = []
        group.append(recording)
    if group:
        yield group


def _is_continuation(group: Sequence[_Recording], recording: _Recording) -> bool:
    first, seconds = group[0], sum(segment.header.seconds for segment in group)
    first_key, key = (item.search and item.search.idempotency_key for item in (first, recording))
    return bool(
        first.start.time
        and recording.start.time
        and abs(recording.start.time.timestamp() - first.start.time.timestamp() - seconds) <= _MAX_DRIFT_SECONDS
        and first.header.stream_format
        and (first.series, first.header.stream_format, first_key)
        == (recording.series, recording.header.stream_format, key)
        and max(first.header.seconds, recording.header.seconds) <= _MAX_SEGMENT_SECONDS
        and seconds < _MAX_JOINED_SECONDS
        and sum(segment.size for segment in (*group, recording)) <= _MAX_JOINED_BYTES
    )

"""Searches one recording through the service, and reports on it."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from io import SEEK_END
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rich.console import Console
from rich.progress import Progress

from gaitdef.cli import output
from gaitdef.cli.output import CommandError
from gaitdef.cli.recorder.start_times import describe_zone, parse_path_time, resolve_local_time
from gaitdef.cli.recorder.videos import Header, read_creation_time, read_header
from gaitdef.client import Client
from gaitdef.client.options import JobOptions
from gaitdef.client.replies import JobItem


class StartTime(NamedTuple):
    time: datetime | None = None
    origin: str = "Neither its path nor its header holds a time, so its sightings have none."

    def describe(self) -> str:
        return f"It began at {self.time.isoformat()}, {self.origin}." if self.time else self.origin


@dataclass
class Searcher:
    """One run of `gaitdef search`."""

    client: Client
    options: JobOptions
    zone: tzinfo | None  # of times that give none. None is this host's
    time_format: re.Pattern[str] | None
    is_dry_run: bool
    rows: list[dict[str, Any]] = field(default_factory=list)  # sightings or, in a dry run, files
    has_failed: bool = False

    def search_file(self, path: Path, recorded_at: datetime | None) -> None:
        """Searches a file that was named on the command line, whether or not it has been searched before."""
        start = StartTime(recorded_at, "as given")
        if not recorded_at:
            start = self._find_named_start_time(path) if path.is_file() else StartTime()
        if self.is_dry_run:
            return self.add_planned_file(path, start, self.options.get("source"))
        print_note(path, start.describe())
        with path.open("rb") as file:
            job = self.run_job(file, self.options | {"recorded_at": start.time})
        self.report_job(job, [(path, 0)])

    def find_start_time(self, path: Path, header: Header) -> StartTime:
        """Raises `CommandError` if the time of `path` is ambiguous."""
        if header.local_time:
            time, origin = header.local_time, "by its first frame"
        elif path_time := parse_path_time(path.absolute(), self.time_format):
            time, origin = path_time.time, "by its path"
        else:
            return self._read_creation_time(path) or StartTime()
        origin += f", in {describe_zone(time.tzinfo or self.zone)}"
        return StartTime(resolve_local_time(time, self.zone, path.stat().st_mtime - header.seconds), origin)

    def run_job(self, file: BinaryIO, options: JobOptions, idempotency_key: str | None = None) -> JobItem:
        """Sends `file`, and waits for its job to end."""
        with _show_progress() as progress:
            size = file.seek(0, SEEK_END) if file.seekable() else 0
            with progress.wrap_file(file, size, description="Sending") as recording:
                job = self.client.create_job(recording, idempotency_key=idempotency_key, **options)
        return self.wait_for_job(job)

    def wait_for_job(self, job: JobItem) -> JobItem:
        """Ctrl-C cancels `job`."""
        job_id = job["job_id"]
        with _show_progress() as progress:
            task = progress.add_task("Queued", total=1)
            try:
                for job in self.client.follow_job(job_id):
                    description = f"{job['state'].title()}: {job['tracks']} tracks"
                    progress.update(task, completed=job["progress"], description=description)
            except KeyboardInterrupt:
                self.client.cancel_job(job_id)
                raise
        return job

    def report_job(self, job: JobItem, parts: Sequence[tuple[Path, float]]) -> None:
        """`parts` lists the files of the job's recording, each with the seconds at which it begins there."""
        for sighting in sorted(self.client.list_sightings(job=job["job_id"]), key=lambda item: item["start"]):
            path, offset = next((part for part in reversed(parts) if part[1] <= sighting["start"]), parts[0])
            times = {"start": round(sighting["start"] - offset, 3), "end": round(sighting["end"] - offset, 3)}
            box = sighting["box"] | {"seconds": round(sighting["box"]["seconds"] - offset, 3)}
            self.rows.append({"file": str(path), **sighting, **times, "box": box})
        if job["state"] == "done":
            for line in _describe_job(job):
                print_note(parts[0][0], line)
        else:
            self.report_error(parts[0][0], job["error"]["detail"] if job["error"] else "The job was cancelled.")

    def report_error(self, path: object, error: object) -> None:
        output.print_error(f"{path}: {error}")
        self.has_failed = True

    def add_planned_file(self, path: Path, start: StartTime, source: str | None) -> None:
        recorded_at, origin = (start.time.isoformat(), start.origin) if start.time else (None, None)
        self.rows.append({"file": str(path), "source": source, "recorded_at": recorded_at, "origin": origin})

    def _find_named_start_time(self, path: Path) -> StartTime:
        """Such a file may come from a phone in any time zone, so its creation time is preferred to its name."""
        stream_index = self.options.get("stream")
        if not (self.zone or self.time_format) and (start := self._read_creation_time(path)):
            return start
        try:
            return self.find_start_time(path, read_header(path, stream_index))
        except CommandError as error:
            if self.zone or self.time_format:
                raise
            return StartTime(None, f"Its sightings have no time. {error}")

    def _read_creation_time(self, path: Path) -> StartTime | None:
        time = read_creation_time(path, self.options.get("stream"))
        return StartTime(time, "by its header's creation time, in UTC") if time else None


def print_note(path: Path, note: str) -> None:
    print(output.format_plain_text(f"{path}: {note}"), file=sys.stderr)


def _show_progress() -> Progress:
    return Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def _describe_job(job: JobItem) -> Iterator[str]:
    yield (
        f"{job['sightings']} sightings among {job['tracks']} tracks in {job['searched_seconds']:.1f} s searched; "
        f"{job['unusable_tracks']} more gave no usable pass. False sightings expected: "
        f"{job['expected_false_sightings']:.2g}{' (extrapolated)' * job['extrapolated']}."
    )
    if job["repeated_sightings"]:
        yield f"{job['repeated_sightings']} more sightings were already stored, from an overlapping recording."
    for gap in job["gaps"]:
        yield f"Not searched from {gap['start']:.1f} to {gap['end']:.1f} s: {gap['code']}."
    if job["remedy"]:
        yield job["remedy"]

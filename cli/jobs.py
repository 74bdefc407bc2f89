"""`gaitdef search`, and `gaitdef jobs`."""

from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gaitdef.cli import output
from gaitdef.cli.cameras import Line, parse_pixels
from gaitdef.cli.events import print_sightings
from gaitdef.cli.options import AsCsv, Budget, PixelAspect, Rotate, Stream, parse_time_option
from gaitdef.cli.output import AsJson, CommandError
from gaitdef.service.vocabulary import DEFAULT_BUDGET, DEFAULT_GALLERY

if TYPE_CHECKING:
    from gaitdef.client.options import JobOptions

app = typer.Typer(help="List and cancel the jobs that search recordings.", no_args_is_help=True)


def search(
    paths: Annotated[
        list[Path], typer.Argument(exists=True, help="Videos of up to 24 hours each, or a recorder's directories.")
    ],
    gallery: Annotated[str, typer.Option("--gallery", "-g")] = DEFAULT_GALLERY,
    recorded_at: Annotated[
        str | None, typer.Option(help="When it began. Default: the time in the file or its path.")
    ] = None,
    time_zone: Annotated[
        str | None, typer.Option(help="The recorder's, such as Europe/Berlin or +01:00. Default: this host's.")
    ] = None,
    time_format: Annotated[
        str | None, typer.Option(help="The time in each path, such as '%d-%m-%Y %H.%M.%S', if it is not recognised.")
    ] = None,
    budget: Budget = DEFAULT_BUDGET,
    fps: Annotated[float | None, typer.Option(help="The frame rate, if the file's is wrong.")] = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    source: Annotated[str | None, typer.Option(help="The camera that made them.")] = None,
    region: Annotated[str | None, typer.Option(help="Search only LEFT,TOP,RIGHT,BOTTOM, in pixels.")] = None,
    line: Line = None,
    include: Annotated[
        list[str] | None, typer.Option(help="In a directory, only the files whose name or path matches this glob.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="In a directory, skip what ended before this time.")] = None,
    settle_seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="In a directory, a file must be unchanged for this long.")
    ] = 15,
    again: Annotated[bool, typer.Option("--again", help="In a directory, also search what was searched.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files and their times; send nothing.")] = False,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Find when enrolled people were seen in long recordings. In a directory, only new files are searched."""
    from gaitdef.cli.connection import create_client
    from gaitdef.cli.recorder.directory import Selection, search_directory
    from gaitdef.cli.recorder.search import Searcher
    from gaitdef.cli.recorder.start_times import compile_time_format, parse_time_zone
    from gaitdef.client import GaitdefError

    if recorded_at and (len(paths) > 1 or paths[0].is_dir()):
        raise CommandError("--recorded-at is the start of one recording. Search each file on its own.")
    options: JobOptions = {
        "gallery": gallery,
        "budget": budget,
        "fps": fps,
        "rotate": rotate,
        "pixel_aspect": pixel_aspect,
        "stream": stream,
        "source": source,
        "region": parse_pixels(region, "--region"),
        "line": parse_pixels(line, "--line"),
    }
    zone, pattern = parse_time_zone(time_zone), compile_time_format(time_format) if time_format else None
    start_time = _parse_local_time(recorded_at, zone)
    selection = Selection(include or (), _parse_local_time(since, zone), settle_seconds, again)
    searcher = Searcher(create_client(), options, zone, pattern, dry_run)
    for path in paths:
        try:
            if path.is_dir():
                search_directory(searcher, path, selection)
            else:
                searcher.search_file(path, start_time)
        except (CommandError, GaitdefError) as error:
            searcher.report_error(path, error)
    if not dry_run:
        print_sightings(searcher.rows, ("file",), as_json, as_csv)
    elif as_csv:
        output.print_csv(searcher.rows, ("file", "source", "recorded_at", "origin"))
    else:
        output.print_listing(searcher.rows, as_json)
    raise typer.Exit(searcher.has_failed)


def _parse_local_time(text: str | None, zone: tzinfo | None) -> datetime | None:
    from gaitdef.cli.recorder.start_times import resolve_local_time

    return resolve_local_time(datetime.fromisoformat(text), zone) if text and parse_time_option(text) else None


@app.command("list")
def list_jobs(as_json: AsJson = False) -> None:
    """List jobs, newest first."""
    from gaitdef.cli.connection import create_client

    columns = (
        "job_id",
        "gallery",
        "state",
        "progress",
        "searched_seconds",
        "gaps",
        "sightings",
        "tracks",
        "created_at",
    )
    jobs = create_client().list_jobs()
    output.print_listing(jobs if as_json else ({**job, "gaps": len(job["gaps"])} for job in jobs), as_json, columns)


@app.command()
def cancel(job_id: str, as_json: AsJson = False) -> None:
    """Stop a job and delete its recording."""
    from gaitdef.cli.connection import create_client

    create_client().cancel_job(job_id)
    output.print_result({"cancelled": job_id}, as_json, f"Cancelled {job_id}.")

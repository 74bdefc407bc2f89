"""`gaitdef enroll-tree`: enrol many people. Walks are sent concurrently, so that the service can batch them."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gaitdef.cli import output
from gaitdef.cli.options import PixelAspect, Rotate, Stream
from gaitdef.cli.output import AsJson, CommandError
from gaitdef.cli.walks import FATAL_ERROR_CODES, Fps, Gallery, Source
from gaitdef.model.errors import WalkError
from gaitdef.service.vocabulary import DEFAULT_GALLERY

if TYPE_CHECKING:
    from gaitdef.cli.journal import Journal
    from gaitdef.cli.tree import WalkPath
    from gaitdef.client.options import EnrolOptions

_FATAL_CODES = FATAL_ERROR_CODES | {"database_unavailable", "storage_full", "overloaded", "failed"}
Reply = dict[str, Any]


def enroll_tree(
    root: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Holds a folder for each person.")],
    gallery: Gallery = DEFAULT_GALLERY,
    consent: Annotated[str | None, typer.Option(help="Your reference to everyone's consent.")] = None,
    expires_at: Annotated[str | None, typer.Option(help="When to erase, such as 2031-01-31T00:00:00Z.")] = None,
    fps: Fps = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    source: Source = None,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="How many walks to send at once.")] = 8,
    again: Annotated[
        bool, typer.Option("--again", help="Send every walk, even if erased, or its id was changed.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Enrol every walk in a folder tree. Run it again to resume."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from gaitdef.cli.connection import create_client
    from gaitdef.cli.journal import DirectoryState, JournalTracer, UploadRecord, compute_content_hash
    from gaitdef.client import GaitdefError

    walks, client, counts = _find_walks(root), create_client(), Counter[str]()
    fields: EnrolOptions = {"consent": consent, "expires_at": expires_at, "fps": fps, "source": source}
    fields |= {"rotate": rotate, "pixel_aspect": pixel_aspect, "stream": stream}
    option_values = {field: str(value) for field, value in fields.items() if value is not None}
    journal = _open_journal(gallery)
    tracer = JournalTracer(client, gallery, journal) if journal and journal.list_walk_ids() else None
    hashes = _hash_walks(walks) if tracer else {}
    states: dict[str, DirectoryState] = {}

    def send_walk(walk: WalkPath) -> Reply:
        nonlocal journal
        directory = walk.person.subject
        state = DirectoryState(directory)
        try:
            if tracer:
                state = states.get(directory) or tracer.trace_directory(directory, set(hashes[directory].values()))
                states[directory] = state
            upload_hash = hashes.get(directory, {}).get(walk.path, "")
            reason = state.get_skip_reason(upload_hash, option_values)
            if (
                upload_hash not in state.sent
                and journal
                and journal.old_marks
                and walk.compute_legacy_hash() in journal.old_marks
            ):
                reason = reason or "earlier_release"  # an old-format journal cannot tell an erased walk from a lost one
            if reason and not again:
                return {"outcome": "skipped", "subject": state.subject, "reason": reason}
            # Send the name only if no earlier upload is still enrolled, so that a later rename is not overwritten.
            options = fields | {"name": None if state.walks else walk.person.name, "check_history": not again}
            reply = client.enrol(state.subject, parts := walk.parts(), gallery=gallery, **options)
        except (CommandError, GaitdefError, WalkError, OSError) as error:
            if (code := getattr(error, "code", "unreadable")) in _FATAL_CODES:
                raise CommandError(f"{error} The same command will resume.", code) from None
            if code in ("subject_erased", "walk_erased"):
                return {"outcome": "skipped", "subject": state.subject, "reason": "erased"}
            return {"outcome": "refused", "code": code, "detail": str(error)}
        if journal := journal or _open_journal(gallery):
            walk_ids = [walk_id for entry in reply["passes"] if (walk_id := entry["walk_id"])] or [reply["walk_id"]]
            journal.add(directory, compute_content_hash(parts), UploadRecord(option_values.get("fps", "-"), walk_ids))
        return {"outcome": "duplicate" if reply["duplicate"] else "enrolled", **reply}

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as progress:
        for walk, reply in progress.track(
            _send_concurrently(send_walk, walks, jobs), len(walks), description="Enrolling"
        ):
            outcome = "erased" if reply.get("reason") == "erased" else reply["outcome"]
            counts.update([outcome, *(["flagged"] if reply.get("flags") else [])])
            if as_json:
                output.print_result({"path": str(walk.path), **reply}, True, "")
            elif reply["outcome"] == "refused":
                output.print_error(f"{walk.path}: {reply['detail']}")
            elif reply.get("flags"):
                print(
                    output.format_plain_text(
                        f"{walk.path}: flagged {', '.join(flag['code'] for flag in reply['flags'])}"
                    )
                )
    if not as_json:
        print(
            f"Enrolled {counts['enrolled']} of {len(walks)} walks; {counts['duplicate']} were there already, "
            f"{counts['skipped']} done by an earlier run, {counts['erased']} left out as erased, "
            f"{counts['refused']} refused and {counts['flagged']} flagged."
        )
    if counts["refused"]:
        raise typer.Exit(1)


def _find_walks(root: Path) -> list[WalkPath]:
    from gaitdef.cli.tree import Person, find_walks, list_entries

    directories = [entry for entry in list_entries(root) if entry.is_dir()]
    if not (walks := [walk for directory in directories for walk in find_walks(directory, Person.of(directory))]):
        raise CommandError(f"{root} has no walks. It should hold a folder for each subject, with their walks inside.")
    if stray_file_count := len(list_entries(root)) - len(directories):
        print(f"Leaving out {stray_file_count} files that are in no subject's folder.", file=sys.stderr)
    return walks


def _hash_walks(walks: list[WalkPath]) -> dict[str, dict[Path, str]]:
    """Returns the content hash of each walk, by subject and path. An unreadable walk is reported when it is sent."""
    from rich.console import Console
    from rich.progress import track

    from gaitdef.cli.journal import compute_content_hash
    from gaitdef.client import GaitdefError

    hashes: dict[str, dict[Path, str]] = {walk.person.subject: {} for walk in walks}
    for walk in track(walks, "Reading", console=Console(stderr=True), transient=True):
        with suppress(GaitdefError, WalkError, OSError):
            hashes[walk.person.subject][walk.path] = compute_content_hash(walk.parts())
    return hashes


def _open_journal(gallery: str) -> Journal | None:
    """The gallery's journal, or None if the gallery does not exist. A deleted and recreated gallery gets a new one."""
    from gaitdef.cli.connection import create_client, load_settings
    from gaitdef.cli.journal import Journal
    from gaitdef.client import NotFound

    try:
        created_at = create_client().read_gallery(gallery)["created_at"]
    except NotFound:
        return None
    return Journal(load_settings().data_dir / "journals", f"{gallery}/{created_at}")


def _send_concurrently(
    send_walk: Callable[[WalkPath], Reply], walks: list[WalkPath], max_workers: int
) -> Iterator[tuple[WalkPath, Reply]]:
    """Yield each walk and its reply on completion. At most `max_workers` are queued, so it can stop promptly."""
    pending_walks = iter(walks)
    with ThreadPoolExecutor(max_workers) as pool:
        walks_by_future = {pool.submit(send_walk, walk): walk for walk in itertools.islice(pending_walks, max_workers)}
        while walks_by_future:
            for future in wait(walks_by_future, return_when=FIRST_COMPLETED).done:
                yield walks_by_future.pop(future), future.result()
                walks_by_future |= {pool.submit(send_walk, walk): walk for walk in itertools.islice(pending_walks, 1)}

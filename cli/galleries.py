"""`gaitdef gallery`: list, check, erase, back up and restore galleries."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gaitdef.cli import output
from gaitdef.cli.options import read_url_option
from gaitdef.cli.output import AsJson, CommandError
from gaitdef.cli.walks import Gallery, Subject
from gaitdef.service.vocabulary import DEFAULT_GALLERY

if TYPE_CHECKING:
    from gaitdef.client import Client
    from gaitdef.client.options import GalleryChanges
    from gaitdef.service.settings import Settings
    from gaitdef.service.storage.backup import CarryOverResult

app = typer.Typer(help="List, check, erase, back up and restore galleries.", no_args_is_help=True)
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


@app.command("list")
def list_galleries(as_json: AsJson = False) -> None:
    """The galleries, their sizes, and the progress of any re-embedding."""
    output.print_listing(create_client().list_galleries(), as_json)


@app.command()
def subjects(
    gallery: Gallery = DEFAULT_GALLERY,
    find: Annotated[str, typer.Option(help="Words of a name or an id.")] = "",
    as_json: AsJson = False,
) -> None:
    """The people in a gallery."""
    output.print_listing(create_client().find_subjects(find, gallery=gallery), as_json)


@app.command()
def walks(subject: Subject, gallery: Gallery = DEFAULT_GALLERY, as_json: AsJson = False) -> None:
    """A person's enrolled walks."""
    output.print_listing(create_client().list_walks(subject, gallery=gallery), as_json)


@app.command()
def scan(gallery: Gallery = DEFAULT_GALLERY, as_json: AsJson = False) -> None:
    """Find enrolled walks that resemble another person's, differ from their owner's others, or have bad masks."""
    flagged = list(create_client().scan_gallery(gallery))
    if as_json:
        output.print_listing(flagged, as_json)
        return
    flags = [{**walk, **flag} for walk in flagged for flag in walk["flags"]]
    output.print_listing(flags, as_json, ("subject", "walk_id", "source", "code", "other_subject", "distance"))
    for code, detail in {flag["code"]: flag["detail"] for flag in flags}.items():
        print(output.format_plain_text(f"{code}: {detail}"))


@app.command()
def sources(gallery: Gallery = DEFAULT_GALLERY, as_json: AsJson = False) -> None:
    """Show whether each camera or segmenter's scores have drifted from the calibration."""
    output.print_listing(create_client().list_sources(gallery), as_json)


@app.command("set")
def set_gallery(
    false_match_target: Annotated[
        str | None, typer.Option(help="The accepted chance, per search, of naming a stranger: 0.001, or 'default'.")
    ] = None,
    review_days: Annotated[
        float | None, typer.Option(help="For how long to keep matches and near misses for review. 0 erases them all.")
    ] = None,
    gallery: Gallery = DEFAULT_GALLERY,
    as_json: AsJson = False,
) -> None:
    """Change a gallery's settings. Those that are left out keep their values."""
    settings: GalleryChanges = {} if review_days is None else {"review_days": review_days}
    try:
        if false_match_target is not None:
            settings["false_match_target"] = None if false_match_target == "default" else float(false_match_target)
    except ValueError:
        raise CommandError("--false-match-target takes a number, such as 0.001, or 'default'.") from None
    if not settings:
        raise CommandError("Give --false-match-target or --review-days.")
    reply = create_client().set_gallery(gallery, **settings)
    summary = f"false-match target {reply['false_match_target'] or 'default'}, review days {reply['review_days']:g}"
    output.print_result(reply, as_json, f"The settings of {gallery} are now: {summary}.")


@app.command()
def erase(
    subject: Subject,
    walk: Annotated[str | None, typer.Option(help="Erase only the walk with this id.")] = None,
    gallery: Gallery = DEFAULT_GALLERY,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Erase a person, or one of their walks."""
    if walk is None:
        _erase_resource(f"{subject} in {gallery}", yes, as_json, "galleries", gallery, "subjects", subject)
    else:
        _erase_resource(
            f"walk {walk} of {subject}", yes, as_json, "galleries", gallery, "subjects", subject, "walks", walk
        )


@app.command()
def delete(gallery: str, yes: Yes = False, as_json: AsJson = False) -> None:
    """Erase a whole gallery."""
    _erase_resource(f"the gallery {gallery} and everyone in it", yes, as_json, "galleries", gallery)


@app.command()
def merge(
    subject: Subject,
    into: Annotated[str, typer.Argument(help="The id that remains.")],
    gallery: Gallery = DEFAULT_GALLERY,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Move a subject's walks and sightings to another, for one person who was enrolled twice."""
    _confirm_action(f"Merge {subject} into {into} in {gallery}?", yes)
    output.print_result(
        create_client().merge_subjects(subject, into, gallery=gallery), as_json, f"Merged {subject} into {into}."
    )


@app.command()
def change_id(subject: Subject, new: str, gallery: Gallery = DEFAULT_GALLERY, as_json: AsJson = False) -> None:
    """Give a person another id."""
    output.print_result(create_client().change_id(subject, new, gallery=gallery), as_json, f"{subject} is now {new}.")


@app.command()
def export(subject: Subject, file: Path, gallery: Gallery = DEFAULT_GALLERY, as_json: AsJson = False) -> None:
    """Write all that is held on a person to a ZIP file."""
    client = create_client()
    client.read_subject(subject, gallery=gallery)  # so that a mistyped id does not truncate an existing `file`
    with open(file, "wb", opener=partial(os.open, mode=0o600)) as output_file:
        client.download_subject(subject, output_file, gallery=gallery)
    output.print_result({"export": str(file)}, as_json, f"Wrote {file}. It holds biometric data: keep it safe.")


@app.command()
def backup(file: Path, as_json: AsJson = False) -> None:
    """Copy this machine's galleries, keys and audit log to a new file. The service may be running."""
    from gaitdef.cli.connection import load_settings
    from gaitdef.service.storage.backup import copy_database

    settings = load_settings()
    copy_database(_get_database_path(settings), file)
    _record_action(settings, "backup")
    output.print_result({"backup": str(file)}, as_json, f"Backed up to {file}. It holds biometric data: keep it safe.")


@app.command()
def restore(file: Path, yes: Yes = False, as_json: AsJson = False) -> None:
    """Restore a backup. Later erasures, merges, renames and revocations are applied to it again."""
    from gaitdef.cli.connection import load_settings
    from gaitdef.service.storage.backup import copy_database, replace_database
    from gaitdef.service.storage.keys import select_master_keys

    settings = load_settings()
    target = _get_database_path(settings)
    summary = None
    if target.exists():
        if not yes:
            question = f"Replace {target}? Whatever was enrolled or created since the backup will be lost."
            typer.confirm(output.format_plain_text(question), abort=True, err=True)
        summary = replace_database(file, target, select_master_keys(settings))
    else:
        copy_database(file, target)
    _report_restore(settings, str(target), summary, as_json)


@app.command()
def carry_over(
    url: Annotated[str, typer.Argument(help="The URL of the database that was replaced, or - to type it in.")],
    as_json: AsJson = False,
) -> None:
    """After pg_restore, apply the replaced database's later erasures, merges, renames and revocations."""
    from contextlib import closing

    from gaitdef.cli.connection import load_settings
    from gaitdef.gallery.storage.database import Database, get_sqlite_path
    from gaitdef.service.storage.backup import carry_over as apply_changes
    from gaitdef.service.storage.connections import open_database
    from gaitdef.service.storage.keys import select_master_keys

    settings, url = load_settings(), read_url_option(url)
    if get_sqlite_path(url) or get_sqlite_path(settings.database()):
        raise CommandError("This works on PostgreSQL only. On SQLite, `gaitdef gallery restore` does it.")
    master_keys = select_master_keys(settings)
    with (
        closing(open_database(url, master_keys)) as replaced,
        closing(Database(settings.database())) as restored,
        replaced.read() as replaced_db,
        restored.write(essential=True) as restored_db,
    ):
        summary = apply_changes(replaced_db, restored_db, master_keys)
    _report_restore(settings, "the database of GAITDEF_DATABASE_URL", summary, as_json)


def _report_restore(settings: Settings, target: str, summary: CarryOverResult | None, as_json: bool) -> None:
    counts = summary and {"erased_walks": summary.erased_walks, "revoked_keys": summary.revoked_keys}
    displaced = summary.displaced_subjects if summary else []
    notes = [f"Restored to {target}."]
    if counts:
        notes.append("Erased {erased_walks} walks and revoked {revoked_keys} keys again.".format(**counts))
    else:
        notes.append("Repeat any erasure or revocation made since the backup.")
    notes += [
        "The backup's {subject} in {gallery} is now {new_subject}, since someone else has that id.".format(**subject)
        for subject in displaced
    ]
    missing_secrets = _record_action(settings, "restore")
    if any(missing_secrets.values()):
        notes.append("Some URLs and secrets are missing, or cannot be decrypted with this encryption key.")
        notes += [f"Give the camera {name} its URL again." for name in missing_secrets["cameras"]]
        notes += [f"Remove the webhook {webhook_id} and add it again." for webhook_id in missing_secrets["webhooks"]]
    report = {
        "restored": target,
        "carried_over": counts,
        "displaced_subjects": displaced,
        "missing_secrets": missing_secrets,
    }
    output.print_result(report, as_json, " ".join(notes))


def create_client() -> Client:
    from gaitdef.cli import connection  # slow to import

    return connection.create_client()


def _confirm_action(question: str, skip_prompt: bool) -> None:
    if not skip_prompt:
        typer.confirm(output.format_plain_text(f"{question} This cannot be undone."), abort=True, err=True)


def _erase_resource(description: str, skip_prompt: bool, as_json: bool, *path_segments: str) -> None:
    from gaitdef.client.calls import Call, build_path

    path = build_path(*path_segments)
    _confirm_action(f"Erase {description}?", skip_prompt)
    create_client().send(Call[None]("DELETE", path))
    output.print_result({"erased": path}, as_json, f"Erased {description}.")


def _get_database_path(settings: Settings) -> Path:
    from gaitdef.gallery.storage.database import get_sqlite_path

    if path := get_sqlite_path(settings.database()):
        return path
    raise CommandError("This works on SQLite only. Use your database server's own tools.")


def _record_action(settings: Settings, action: str) -> dict[str, list[str]]:
    """Adds `action` to the audit log. Returns the cameras and webhooks whose secrets cannot be decrypted."""
    from contextlib import closing

    from gaitdef.gallery.errors import GalleryError
    from gaitdef.gallery.storage.database import Database
    from gaitdef.service.storage import audit, keys
    from gaitdef.service.storage.connections import list_undecryptable, open_database

    try:
        # A backup needs no key, and must not encrypt anything with one that the service may not have.
        master_keys = keys.select_master_keys(settings) if action == "restore" else None
        database = open_database(settings.database(), master_keys) if master_keys else Database(settings.database())
        with closing(database), database.write(essential=True) as db:
            audit.record_events(db, [audit.Event(action, keys.COMMAND_LINE)])
            return list_undecryptable(db) if master_keys else {}
    except GalleryError as error:
        print(
            output.format_plain_text(f"The {action} is complete, but is not in the audit log. {error}"), file=sys.stderr
        )
        return {}

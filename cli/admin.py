"""`gaitdef keys`, `audit` and `doctor`."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gaitdef.cli import output
from gaitdef.cli.options import AsCsv, Time, parse_time_option
from gaitdef.cli.output import AsJson, CommandError
from gaitdef.service.vocabulary import Relation, Role

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from gaitdef.client.options import AuditFilter

keys_app = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)

_AUDIT_COLUMNS = ("at", "action", "outcome", "subject", "name", "gallery", "key", "source", "note", "search_id")


# `gaitdef keys`. It calls the service if GAITDEF_URL is set. Otherwise it opens the database, and needs no key.


@keys_app.command()
def create(
    name: Annotated[str, typer.Argument(help="Shown in the audit log.")],
    role: Annotated[Role, typer.Option(help="Each role includes those listed before it.")] = "identify",
    gallery: Annotated[list[str] | None, typer.Option("--gallery", "-g", help="Limit it to these galleries.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key and print it. It cannot be shown again."""
    from pydantic import ValidationError

    from gaitdef.cli.connection import create_client, load_settings
    from gaitdef.service.schemas.requests import NewKey
    from gaitdef.service.storage import keys

    try:
        key_fields = NewKey(name=name, role=role, galleries=gallery or None).model_dump()
    except ValidationError as error:
        raise CommandError(
            "; ".join(f"{field_error['loc'][0]}: {field_error['msg']}" for field_error in error.errors())
        ) from None
    if load_settings().url:
        secret = create_client().create_key(**key_fields)["key"]
    else:
        with _open_transaction() as db:
            secret = keys.create_key(db, keys.Key(**key_fields), keys.COMMAND_LINE)
    output.print_result({**key_fields, "key": secret}, as_json, secret)


@keys_app.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """List the keys' names, roles and galleries. Secrets are never shown."""
    from gaitdef.cli.connection import create_client, load_settings
    from gaitdef.service.schemas.responses import KeyItem
    from gaitdef.service.storage import keys

    if load_settings().url:
        output.print_listing(create_client().list_keys(), as_json)
    else:
        with _open_transaction() as db:
            items = [KeyItem(**row).model_dump(mode="json") for row in keys.list_keys(db)]
        output.print_listing(items, as_json)


@keys_app.command()
def revoke(name: str, as_json: AsJson = False) -> None:
    """Stop a key from working, at once."""
    from gaitdef.cli.connection import create_client, load_settings
    from gaitdef.service.storage import keys

    if load_settings().url:
        create_client().revoke_key(name)
    else:
        with _open_transaction(essential=True) as db:
            keys.revoke_key(db, name, keys.COMMAND_LINE)
    output.print_result({"revoked": name}, as_json, f"Revoked {name}.")


@contextmanager
def _open_transaction(*, essential: bool = False) -> Iterator[Connection]:
    from gaitdef.cli.connection import load_settings
    from gaitdef.gallery.storage.database import Database

    with closing(Database(load_settings().database())) as database, database.write(essential=essential) as db:
        yield db


def audit(
    subject: Annotated[str | None, typer.Option(help="Rows about this person, even as a claim or a candidate.")] = None,
    relation: Annotated[Relation | None, typer.Option(help="Only rows where --subject is this.")] = None,
    gallery: Annotated[str | None, typer.Option("--gallery", "-g", help="The gallery, and that of --subject.")] = None,
    action: Annotated[str | None, typer.Option(help="Such as identify, enrol or create_key.")] = None,
    key: Annotated[str | None, typer.Option(help="The name of the key that asked.")] = None,
    source: Annotated[str | None, typer.Option(help="The camera or segmenter.")] = None,
    since: Time = None,
    until: Time = None,
    limit: Annotated[int, typer.Option(min=1, help="How many rows to show. --csv gives all.")] = 100,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Read the audit log, newest first."""
    from gaitdef.cli.connection import create_client

    filters: AuditFilter = {"subject": subject, "gallery": gallery, "action": action, "key": key, "source": source}
    filters |= {"since": parse_time_option(since), "until": parse_time_option(until), "relation": relation}
    if as_csv:
        create_client().download_audit(sys.stdout.buffer, **filters)
    else:
        rows = islice(create_client().read_audit(**filters), limit)
        columns = ("relation", *_AUDIT_COLUMNS) if subject else _AUDIT_COLUMNS
        output.print_listing(
            rows if as_json else ({**row, "note": _format_note(row)} for row in rows), as_json, columns
        )


def _format_note(row: Mapping[str, Any]) -> str | None:
    """A search's reviews, the key that was made or revoked, or why a walk named no one."""
    reviews = ", ".join(f"{review['verdict']} {review['subject'] or '(erased)'}" for review in row["reviews"])
    return reviews or next(filter(None, map(row["details"].get, ("name", "reason", "code"))), None)


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on. Put TLS in front of any other.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="Processes, each with its own copy of the model.")] = 1,
) -> None:
    """Run the service."""
    from gaitdef.cli.connection import load_settings

    load_settings()
    from gaitdef.service.api import server

    if not server.run_server(host, port, workers):
        raise typer.Exit(1)


def doctor(as_json: AsJson = False) -> None:
    """Check that this host can run the service with its settings, and say what to fix."""
    from gaitdef.cli.connection import load_settings
    from gaitdef.model.concurrency import size_thread_pools

    settings, has_failed = load_settings(), False
    size_thread_pools()
    from gaitdef.service.doctor import run_checks

    for finding in run_checks(settings):
        output.print_result(finding._asdict(), as_json, f"{finding.state:<5}{finding.check}: {finding.detail}")
        has_failed |= finding.state == "fail"
    raise typer.Exit(has_failed)

"""`gaitdef sightings` and `webhooks`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import typer

from gaitdef.cli import output
from gaitdef.cli.options import AsCsv, SecretUrl, Time, parse_time_option, read_url_option
from gaitdef.cli.output import AsJson
from gaitdef.service.vocabulary import Direction

_SIGHTING_COLUMNS = (
    *("subject", "name", "at", "start", "end", "false_match_probability", "search_id"),
    *("source", "direction", "verdict"),
)

webhooks_app = typer.Typer(help="Send sightings and other events to other systems.", no_args_is_help=True)


def sightings(
    gallery: Annotated[str | None, typer.Option("--gallery", "-g", help="Default: that of the job or camera.")] = None,
    subject: Annotated[str | None, typer.Option(help="Only this person's.")] = None,
    camera: Annotated[str | None, typer.Option(help="Only this camera's.")] = None,
    job: Annotated[str | None, typer.Option(help="Only this job's.")] = None,
    source: Annotated[str | None, typer.Option(help="Only this source's, live or recorded.")] = None,
    direction: Annotated[Direction | None, typer.Option(help="Only those that crossed the line this way.")] = None,
    verdict: Annotated[Literal["confirmed", "rejected", "unreviewed"] | None, typer.Option()] = None,
    since: Time = None,
    until: Time = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List when enrolled people were seen by cameras and in recordings, newest first."""
    from gaitdef.cli.connection import create_client

    items = create_client().list_sightings(
        gallery=gallery,
        subject=subject,
        camera=camera,
        job=job,
        source=source,
        direction=direction,
        verdict=verdict,
        since=parse_time_option(since),
        until=parse_time_option(until),
    )
    print_sightings([dict(item) for item in items], ("camera", "job"), as_json, as_csv)


def print_sightings(items: Sequence[dict[str, Any]], first_columns: Sequence[str], as_json: bool, as_csv: bool) -> None:
    columns = (*first_columns, *_SIGHTING_COLUMNS)
    if as_csv:
        output.print_csv(items, columns)
    elif as_json:
        output.print_listing(items, as_json)
    else:
        output.print_listing(
            [item | {field: _format_offset(item[field]) for field in ("start", "end")} for item in items],
            False,
            columns,
        )


def _format_offset(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


@webhooks_app.command()
def add(
    url: SecretUrl,
    gallery: Annotated[list[str] | None, typer.Option("--gallery", "-g", help="Limit it to these galleries.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a webhook and print its signing secret, which cannot be shown again."""
    from gaitdef.cli.connection import create_client

    webhook = create_client().create_webhook(read_url_option(url), galleries=gallery or None)
    output.print_result(webhook, as_json, webhook["secret"])


@webhooks_app.command("list")
def list_webhooks(as_json: AsJson = False) -> None:
    """List the webhooks, and why any is failing."""
    from gaitdef.cli.connection import create_client

    output.print_listing(create_client().list_webhooks(), as_json)


@webhooks_app.command()
def remove(webhook_id: str, as_json: AsJson = False) -> None:
    """Stop a webhook."""
    from gaitdef.cli.connection import create_client

    create_client().remove_webhook(webhook_id)
    output.print_result({"removed": webhook_id}, as_json, f"Removed {webhook_id}.")

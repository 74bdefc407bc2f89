"""`gaitdef traces link` and `match`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gaitdef.cli.output import AsJson, CommandError, print_listing
from gaitdef.traces import TraceError

app = typer.Typer(help="Audit how little pseudonyms protect a location data set.", no_args_is_help=True)

_EXTRA_MODULES = ("charset_normalizer", "matplotlib", "pandas", "pyarrow", "sklearn")

Data = Annotated[Path, typer.Argument(help="A CSV file, one of SNAP's check-in files, or Geolife's folder.")]
Cell = Annotated[float | None, typer.Option(help="First round positions to cells of this many metres.")]
Plot = Annotated[Path | None, typer.Option(help="Measure coarser cells too, and draw them in this PNG, SVG or PDF.")]
Area = Annotated[str | None, typer.Option(help="SOUTH,NORTH,WEST,EAST or all. Default: all; for Geolife, Beijing.")]
KeepCopies = Annotated[
    bool, typer.Option("--keep-copies", help="Keep trajectories that are identical to another user's.")
]
MaxUsers = Annotated[int, typer.Option(min=2, help="Audit a random sample if there are more users.")]
Validation = Annotated[bool, typer.Option("--validation", help="Use only the training data, split again.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The random seed for sampling, training and ties.")]
Columns = Annotated[list[str] | None, typer.Option("--column", help="Say which column is which: user=device_id")]
Dates = Annotated[str | None, typer.Option(help="The order in dates such as 01/02/2024: dmy, mdy or ymd.")]
Timezone = Annotated[str, typer.Option(help="The time zone for times without one, such as Europe/Oslo.")]


@app.command()
def link(
    data: Data,
    method: Annotated[
        list[str] | None, typer.Option(help="svm (default), bilstm, lstm, gru, markov, hmm, four-points or all.")
    ] = None,
    cell: Cell = None,
    plot: Plot = None,
    min_trips: Annotated[int, typer.Option(min=2, help="Leave out users with fewer raw trajectories.")] = 10,
    epochs: Annotated[int, typer.Option(min=1, help="Training epochs for the recurrent networks.")] = 8,
    area: Area = None,
    keep_copies: KeepCopies = False,
    max_users: MaxUsers = 1000,
    validation: Validation = False,
    seed: Seed = 0,
    columns: Columns = None,
    dates: Dates = None,
    timezone: Timezone = "UTC",
    as_json: AsJson = False,
) -> None:
    """Measure how often a trip can be tied to its user."""
    with _translate_errors():
        from gaitdef.traces.audit import Options, audit_link, resolve_methods
        from gaitdef.traces.link import METHODS
        from gaitdef.traces.source import read_source

        options = Options(
            resolve_methods(method or (), METHODS), cell, plot, area, keep_copies, max_users, validation, seed
        )
        report = audit_link(read_source(data, columns or (), dates, timezone), options, min_trips, epochs)
    _print_report(report, as_json)


@app.command()
def match(
    data: Data,
    method: Annotated[
        list[str] | None, typer.Option(help="profiles (default), cdtraj2vec, shuffled, uncut, tfidf, kbct or all.")
    ] = None,
    cell: Cell = None,
    plot: Plot = None,
    stays: Annotated[
        bool | None, typer.Option(help="Reduce tracks to stay points. Default: Geolife only, but not for profiles.")
    ] = None,
    alternate: Annotated[
        bool, typer.Option("--alternate", help="Assign points to the two releases in turn, so both cover one period.")
    ] = False,
    protocol: Annotated[
        Literal["strict", "paper"],
        typer.Option(help="paper is for comparison with CDTraj2vec's published figures, and uses the true pairing."),
    ] = "strict",
    area: Area = None,
    keep_copies: KeepCopies = False,
    max_users: MaxUsers = 5000,
    validation: Validation = False,
    seed: Seed = 0,
    columns: Columns = None,
    dates: Dates = None,
    timezone: Timezone = "UTC",
    as_json: AsJson = False,
) -> None:
    """Measure how well two releases under different pseudonyms can be joined."""
    with _translate_errors():
        from gaitdef.traces.audit import Options, audit_match, resolve_methods
        from gaitdef.traces.match import METHODS
        from gaitdef.traces.source import read_source

        options = Options(
            resolve_methods(method or (), METHODS), cell, plot, area, keep_copies, max_users, validation, seed
        )
        report = audit_match(read_source(data, columns or (), dates, timezone), options, stays, alternate, protocol)
    _print_report(report, as_json)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        raise CommandError(str(error)) from error
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA_MODULES:
            raise
        raise CommandError(
            f"{error}. This command needs the traces extra: in the checkout, run pip install '.[traces]'."
        ) from error


def _print_report(report: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    from gaitdef.traces.audit import format_row, format_summary

    print(*format_summary(report["data"]), sep="\n")
    for rows in filter(None, (report["methods"], report.get("curve"))):
        print()
        print_listing([format_row(row) for row in rows], as_json=False)

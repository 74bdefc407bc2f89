"""Options that several commands share, and how they are parsed."""

import os
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperCommand

from gaitdef.cli.output import CommandError

Budget = Annotated[float, typer.Option(help="The accepted number of false sightings a day.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Time = Annotated[str | None, typer.Option(help="Such as 2027-01-31T08:00.")]
Report = Annotated[Path | None, typer.Option(help="An HTML file to write a report to.")]
Rotate = Annotated[int | None, typer.Option(metavar="90|180|270", help="Turn the video clockwise by these degrees.")]
PixelAspect = Annotated[float | None, typer.Option(help="A pixel's width over its height, if people look stretched.")]
Stream = Annotated[int | None, typer.Option(min=0, help="Which of several video streams to read, from 0.")]
SecretUrl = Annotated[str, typer.Argument(help="Give - to read it from standard input, if it holds a password.")]


def read_url_option(argument: str) -> str:
    return sys.stdin.readline().strip() if argument == "-" else argument


def parse_time_option(text: str | None) -> str | None:
    """Returns `text` as an ISO 8601 time with a zone, which defaults to the local one."""
    try:
        return text and datetime.fromisoformat(text).astimezone().isoformat()
    except ValueError, OverflowError:
        raise CommandError(f"{text} is not a time. Write it as 2027-01-31T08:00, with a zone if need be.") from None


def check_report_path(report: Path | None) -> None:
    """Raises `CommandError` unless `report` is a valid .html path, so that a typing error cannot overwrite a walk."""
    if report and (report.suffix.lower() not in (".html", ".htm") or not report.parent.is_dir()):
        raise CommandError("--report must end in .html, and be in a folder that exists.")


class FastParsing:
    """A mixin that accepts defaults, strings and readable paths without Typer's validation, which imports Pydantic.

    That import would take a third of a short command's time. String parameters must have no constraint or callback.
    """

    callback: Any

    def get_params(self, ctx: Any) -> Any:
        parameters, annotations = super().get_params(ctx), get_type_hints(self.callback.__wrapped__)  # type: ignore[misc]
        for parameter in parameters:
            parameter.process_value = partial(_process_value, parameter, annotations.get(parameter.name))
        return parameters


class UploadCommand(FastParsing, TyperCommand):
    pass


def _process_value(parameter: Any, annotation: object, context: Any, value: Any) -> Any:
    is_default = value == parameter.default and not parameter.required
    if is_default or (isinstance(value, str) and annotation in (str, str | None)):
        return value
    if value and annotation == list[Path] and all(os.access(path, os.R_OK) for path in value):
        return list(map(Path, value))
    return type(parameter).process_value(parameter, context, value)

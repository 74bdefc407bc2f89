"""Printing. Names and paths come from users, so they are shown as text, never as markup or terminal codes."""

import json
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from gaitdef.service.vocabulary import format_csv_row

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one document per line.")]
_DIRECTION_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


class CommandError(Exception):
    """Ends the command with a message and status 1."""

    def __init__(self, detail: str, code: str = "failed") -> None:
        super().__init__(detail)
        self.code = code


def format_plain_text(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3g}"
    text = ", ".join(value) if isinstance(value, list) else str(value)
    return "".join(ascii(character)[1:-1] if _is_control(character) else character for character in text)


def _is_control(character: str) -> bool:
    return (
        unicodedata.category(character) in ("Cc", "Cs") or unicodedata.bidirectional(character) in _DIRECTION_CONTROLS
    )


def print_error(message: str) -> None:
    print(f"Error: {format_plain_text(message)}", file=sys.stderr)


def print_result(document: Mapping[str, Any], as_json: bool, message: str) -> None:
    print(json.dumps(document) if as_json else format_plain_text(message), flush=True)


def print_csv(items: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    rows = (
        [format_plain_text(cell) if isinstance(cell := item[column], str) else cell for column in columns]
        for item in items
    )
    sys.stdout.writelines(map(format_csv_row, [columns, *rows]))


def print_listing(rows: Iterable[Mapping[str, Any]], as_json: bool, columns: Sequence[str] = ()) -> None:
    items = list(rows)
    if as_json:
        print(json.dumps({"items": items}))
    elif not items:
        print("None.")
    else:
        from rich.cells import cell_len, set_cell_size  # `rich.table` takes ten times as long to import

        columns = columns or list(items[0])
        header = [column.replace("_", " ") for column in columns]
        table = [header, *([format_plain_text(item[column]) for column in columns] for item in items)]
        widths = [max(map(cell_len, cells)) for cells in zip(*table, strict=True)]
        for cells in table:
            print("  ".join(map(set_cell_size, cells, widths, strict=True)).rstrip())

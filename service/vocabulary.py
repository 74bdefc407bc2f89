"""What the service and the command line share. It has no imports that slow `gaitdef --help`."""

import csv
import gc
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

Role = Literal["monitor", "identify", "enrol", "admin"]  # each role includes those before it
ROLES: tuple[Role, ...] = get_args(Role)
Verdict = Literal["confirmed", "rejected"]
Direction = Literal["in", "out"]
Relation = Literal["subject", "candidate"]  # of a person to an audit row
JobState = Literal["queued", "running", "done", "failed", "cancelled"]
CameraState = Literal["waiting", "watching", "stalled", "offline"]
DEFAULT_BUDGET = 0.1  # false sightings a day
DEFAULT_GALLERY = "default"
KEY_FILE_NAME, URL_FILE_NAME = "admin.key", "server.url"  # in the data directory
ID_PATTERN = r"^[A-Za-z0-9_.:-]{1,128}$"

_FORMULA_PREFIXES = ("=", "+", "-", "@")


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Exempts the block's objects from garbage collection, which would scan large libraries repeatedly as they load."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def get_default_data_dir() -> Path:
    from platformdirs import user_data_path

    return user_data_path("gaitdef")


def check_api_key(key: str) -> None:
    """Raises `ValueError`, without quoting `key`, if it cannot be sent as a bearer token."""
    if not all("!" <= character <= "~" for character in key):
        raise ValueError("use printable ASCII without spaces")


def is_only_dots(name: str) -> bool:
    """Whether a name is empty or all dots. HTTP clients resolve "." and ".." in a URL, and reach another route."""
    return not name.strip(".")


def format_csv_row(cells: Iterable[object]) -> str:
    """Formats `cells` as one row. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow(
        f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES) else cell for cell in cells
    )
    return buffer.getvalue()

"""Reads a table or a Geolife directory into validated fixes, and counts the rows that are dropped."""

import csv
import io
import lzma
import re
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd
from pandas.io.common import get_handle  # type: ignore[import-not-found]

from gaitdef.traces import TraceError
from gaitdef.traces.times import convert_serial_days, parse_times

_ROLE_PATTERNS = {
    "user": r"(user|subject|person|participant|device|individual|pseudonym)(id|name)?|uid",
    "time": r"(checkin|utc|local|gps|unix)?(time|timestamp|datetime)(utc|local|ms|s)?|ts|(recorded|tracked)at",
    "date": r"(utc|local)?date(utc|local)?",
    "lat": r"(location|gps)?(lat|latitude)(deg|degrees)?",
    "lon": r"(location|gps)?(lon|lng|long|longitude)(deg|degrees)?",
    "trip": r"(trip|traj|trajectory)(id)?|tid",
}
_REQUIRED_ROLES = ("user", "time", "lat", "lon")
_SNAP_ROW_PATTERN = r"\d+\t\d{4}-\d\d-\d\dT[\d:]+Z\t[^\t]*\t[^\t]*\t[^\t]*"
_SNAP_HEADER = ["user", "time", "lat", "lon", "location"]
_MAX_HEADER_LINE = 50
_BATCH_SIZE = 200_000  # rows held as Python strings at once
_ARCHIVE_ERRORS = (EOFError, ImportError, lzma.LZMAError, tarfile.TarError, zipfile.error, zlib.error)

_MAX_BAD_FRACTION = 0.2  # a higher fraction of bad rows indicates a misread column
_NUMBER_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


def read_table(path: Path, column_options: Sequence[str]) -> pd.DataFrame:
    """Returns a text column for each role, indexed by line number. A row with too many values is left blank.

    `column_options` holds the values of `--column`.
    """
    overrides = _parse_column_options(column_options)
    lines = io.StringIO(_read_text(path), newline="")
    first_lines = list(islice(lines, _MAX_HEADER_LINE))
    if not any(line.strip() for line in first_lines):
        raise TraceError(f"{path} is empty. It needs rows of user, time, latitude and longitude.")
    skip_count, delimiter, header = _find_header(first_lines, overrides)
    indices = _resolve_columns(header, overrides)
    lines.seek(0)
    rows = _parse_rows(lines, skip_count, delimiter, header, list(indices.values()))
    batches = []
    while batch := dict(islice(rows, _BATCH_SIZE)):
        batches.append(pd.DataFrame(list(batch.values()), list(batch), list(indices), dtype="str"))
    if not batches:
        raise TraceError(f"{path} has a header but no rows.")
    table = pd.concat(batches)
    if "date" in table:
        date = table.pop("date").str.replace(r"[ T]00:00(:00)?$", "", regex=True)
        table["time"] = table["time"].mask(table["time"].str.match(r"\d{1,2}:\d\d"), date + " " + table["time"])
    return table


def _read_text(path: Path) -> str:
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as file:
            text = charset_normalizer.from_bytes(file.handle.read()).best()
    except (OSError, ValueError, *_ARCHIVE_ERRORS) as error:
        raise TraceError(f"{path} cannot be read: {error}") from error
    if text is None:
        raise TraceError(f"{path} is not text. Save it as CSV; if compressed, end its name in .gz, .bz2, .xz or .zip.")
    return str(text)


def _find_header(first_lines: list[str], overrides: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """Finds the line and delimiter that name the most roles. Returns (lines before the data, delimiter, header)."""
    if re.fullmatch(_SNAP_ROW_PATTERN, first_lines[0].strip()):
        return 0, "\t", _SNAP_HEADER
    candidates = [
        (number, delimiter, next(csv.reader([line[:50_000].strip("\r\n")], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(first_lines, 1)
        for delimiter in ",;\t|"
        if line.strip()
    ]
    return max(candidates, key=lambda candidate: len(_match_roles(candidate[2], overrides)))


def _parse_rows(
    lines: io.StringIO, skip_count: int, delimiter: str, header: list[str], indices: list[int]
) -> Iterator[tuple[int, list[str]]]:
    """Yields each data row's line number and its values at `indices`."""
    reader = csv.reader(islice(lines, skip_count, None), delimiter=delimiter, skipinitialspace=True)
    width, last_line = len(header), skip_count
    try:
        for row in reader:
            first_line, last_line = last_line + 1, skip_count + reader.line_num
            if last_line > first_line and any(value.count(delimiter) >= width - 1 for value in row):
                raise csv.Error("a quoted value spans whole rows")
            if row == header or not "".join(row).strip():
                continue
            # Extra values mean an unquoted delimiter, after which any value could be in the wrong column.
            values = [""] * width if "".join(row[width:]).strip() else row + [""] * (width - len(row))
            yield first_line, [values[index].strip() for index in indices]
    except csv.Error as error:
        raise TraceError(
            f"Line {last_line} or the next is not valid CSV ({error}). Look for an unclosed quote."
        ) from error


def _parse_column_options(column_options: Sequence[str]) -> dict[str, str]:
    """Parses `ROLE=NAME` strings. An empty name means that no column has the role."""
    overrides = {}
    for option in column_options:
        role, separator, name = option.partition("=")
        if not separator or role not in _ROLE_PATTERNS:
            roles = ", ".join(_ROLE_PATTERNS)
            raise TraceError(f"--column takes ROLE=NAME, where ROLE is one of {roles}; not {option!r}.")
        overrides[role] = name
    return overrides


def _match_roles(header: Sequence[str], overrides: Mapping[str, str]) -> dict[str, list[int]]:
    """Returns the indices of the columns whose names match each role. Roles with no match are omitted."""
    overrides = {role: _normalize_column_name(name) for role, name in overrides.items()}
    matches: dict[str, list[int]] = {}
    for index, name in enumerate(map(_normalize_column_name, header)):
        for role, pattern in _ROLE_PATTERNS.items():
            is_overridden = role in overrides or name in overrides.values()
            if name and (name == overrides.get(role) if is_overridden else re.fullmatch(pattern, name)):
                matches.setdefault(role, []).append(index)
    return matches


def _resolve_columns(header: Sequence[str], overrides: Mapping[str, str]) -> dict[str, int]:
    """Returns each role's column index. Raises `TraceError` if a role is ambiguous, or is required and missing."""
    matches = _match_roles(header, overrides)
    if "time" not in matches and "date" in matches and not overrides.get("time"):
        matches["time"] = matches.pop("date")
    for role in _ROLE_PATTERNS:
        indices = matches.get(role, [])
        if len(indices) > 1:
            names = " or ".join(repr(header[index]) for index in indices)
            raise TraceError(f"The {role} column could be {names}. Rename one, or choose with --column {role}=NAME.")
        if not indices and (role in _REQUIRED_ROLES or overrides.get(role)):
            raise TraceError(
                f"There is no {overrides.get(role) or role} column among {', '.join(header)[:200]!r}. The file needs a "
                f"header with user, time, latitude and longitude; give another name with --column {role}=NAME."
            )
    return {role: matches[role][0] for role in _ROLE_PATTERNS if role in matches}


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@dataclass(frozen=True)
class Source:
    """`fixes` has user, time, lat and lon, sorted by user and time. Users are integers: their names are not kept.

    It also has `trip` if the table did, or `file` for the index of the Geolife file that each fix came from.
    """

    fixes: pd.DataFrame
    counts: dict[str, int]

    @property
    def is_geolife(self) -> bool:
        return "file" in self.fixes


def read_source(path: Path, columns: Sequence[str] = (), dates: str | None = None, timezone: str = "UTC") -> Source:
    """Reads `path`. The other parameters are the values of `--column`, `--dates` and `--timezone`."""
    if not path.exists():
        raise TraceError(f"{path} does not exist.")
    table = None if path.is_dir() else read_table(path, columns)
    rows = _read_geolife(path) if table is None else _parse_table(table, dates, timezone)
    invalid = {role: rows[role].isna() for role in ("user", "time", "trip") if role in rows}
    invalid |= {"lat": ~rows["lat"].between(-90, 90), "lon": ~rows["lon"].between(-180, 180)}
    is_bad = np.logical_or.reduce(list(invalid.values()))
    if is_bad.all() or is_bad.mean() > _MAX_BAD_FRACTION:
        raise TraceError(_describe_bad_rows(invalid, table))
    is_zero = ~is_bad & (rows["lat"] == 0) & (rows["lon"] == 0)  # what devices write when they have no position
    counts = {"rows": len(rows), "bad_rows": int(is_bad.sum()), "zero_fixes": int(is_zero.sum())}
    if table is not None and is_bad.any():
        counts["first_bad_line"] = int(table.index[is_bad][0])
    fixes = rows[~is_bad & ~is_zero]
    if fixes.empty:
        raise TraceError(f"Every fix in {path} is at (0, 0), which stands for no position.")
    for role in fixes.columns.intersection(["user", "trip"]):
        codes, labels = pd.factorize(fixes[role])
        fixes[role] = pd.factorize(labels.map(_normalize_label))[0].astype(np.int32)[codes]
    return Source(fixes.take(np.lexsort((fixes["time"], fixes["user"]))).reset_index(drop=True), counts)


def _normalize_label(label: object) -> str:
    """Normalises whitespace and Unicode composition, so that labels which look the same compare equal."""
    return " ".join(unicodedata.normalize("NFC", str(label)).split())


def _parse_table(table: pd.DataFrame, dates: str | None, timezone: str) -> pd.DataFrame:
    labels = table.drop(columns=["time", "lat", "lon"])
    return labels.mask(labels.isin(["", "NULL", "null", "NaN", "nan", "N/A", "#N/A", "NA", "\\N"])).assign(
        time=parse_times(table["time"], dates, timezone),
        lat=_parse_degrees(table["lat"], "N", "S"),
        lon=_parse_degrees(table["lon"], "E", "W"),
    )


def _parse_degrees(text: pd.Series, positive_suffix: str, negative_suffix: str) -> pd.Series:
    # No coordinate reaches 1,000, so a comma can only be the decimal separator.
    text = text.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-").str.replace(r"^'|°", "", regex=True)
    text = text.str.replace(rf"^([\d.]+) ?{positive_suffix}$", r"\1", regex=True)
    text = text.str.replace(rf"^([\d.]+) ?{negative_suffix}$", r"-\1", regex=True)
    return text.where(text.str.fullmatch(_NUMBER_PATTERN)).astype(float)


def _describe_bad_rows(invalid: dict[str, pd.Series], table: pd.DataFrame | None) -> str:
    """Returns the error message for the role that has the most rows marked in `invalid`."""
    role = max(invalid, key=lambda name: invalid[name].sum())
    summary = f"{invalid[role].sum():,} of {len(invalid[role]):,} rows have no valid {role}"
    if table is None:
        return f"{summary}. Check that the .plt files are in Geolife's format."
    line_number = table.index[invalid[role]][0]
    if not table.loc[[line_number]].ne("").to_numpy().any():
        return f"{summary}: line {line_number} does not match the header. Quote any value that contains the delimiter."
    remedy = {
        "user": "Every row needs one",
        "time": "Write times as 2024-03-01T17:45:00Z, or as Unix time",
        "trip": "Fill it in, or ignore the column with --column trip=",
    }.get(role, "Use decimal degrees, and check that latitude and longitude are not swapped")
    return f"{summary}, such as {table[role][line_number][:80]!r} on line {line_number}. {remedy}."


def _read_geolife(directory: Path) -> pd.DataFrame:
    """Returns a row for each line of `USER/Trajectory/*.plt` under `directory`, with NaN for unparsable values."""
    # Names that start with a dot are the resource forks that macOS writes beside each file.
    paths = sorted(directory.resolve().rglob("[!.]*.plt"))
    if not paths:
        raise TraceError(f"{directory} has no .plt files. Give Geolife's directory, or one CSV or SNAP check-in file.")
    users = pd.Categorical([path.parents[path.parent.name == "Trajectory"].name for path in paths])
    with ThreadPoolExecutor(2) as pool:  # pandas releases the GIL while it parses
        tracks = list(pool.map(_read_plt_file, paths))
    lat, lon, days = np.concatenate(tracks).T
    file_ids = np.repeat(np.arange(len(paths), dtype=np.int32), [len(track) for track in tracks])
    columns = {"user": users[file_ids], "time": convert_serial_days(days), "lat": lat, "lon": lon, "file": file_ids}
    return pd.DataFrame(columns, copy=False)


def _read_plt_file(path: Path) -> np.ndarray:
    """Returns (fixes, 3): latitude, longitude and serial day."""
    try:
        table = pd.read_csv(
            path, skiprows=6, names=range(5), usecols=[0, 1, 4], index_col=False, quoting=csv.QUOTE_NONE
        )
    except ValueError as error:
        raise TraceError(f"{path} is not a Geolife track ({error}). Repair or remove it.") from error
    return np.column_stack([pd.to_numeric(table[column], errors="coerce") for column in table]).astype(float)

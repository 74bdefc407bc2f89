"""Start times in recorders' paths, and their time zones."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from pathlib import PurePath
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from gaitdef.cli.output import CommandError

CLOCK_TOLERANCE_SECONDS = 120  # between the end of a recording and its file's modification time

# Each pattern is searched for in a file's absolute path, without its suffix.
_IN_NAME = r"(?=[^/]*$)"
_DATE = r"(?<!\d)(?P<year>20\d\d)(?P<dash>[-_./]?)(?P<month>\d\d)(?P=dash)(?P<day>\d\d)"
_HOUR = r"(?P<hour>\d\d|\d(?=\D))"
_TIME = _HOUR + r"(?P<colon>[-_.:]?)h?(?P<minute>\d\d)(?P=colon)m?(?P<second>\d\d)(?P<fraction>\d{3}|\.\d{1,6})?(?!\d)"
_MERIDIEM = r"(?:[\s_]?(?P<meridiem>[ap]m)(?![a-z]))?"
_OFFSET = r"[+-]\d\d?(?::?\d\d)?(?!\d)"
# A hyphen may also begin an end time or a counter, so it is a sign only in ISO 8601's form.
_ZONE = rf"(?P<zone>z(?![a-z])|[\s_]?(?:utc|gmt)(?:{_OFFSET})?(?![a-z])|(?=\+|(?(iso)-\d\d:?00(?!\d)|(?!))){_OFFSET})?"
_GAP = r"(?:(?P<iso>t)|[^\d/]{0,4})"  # between a date and a time
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NAME = rf"(?<![a-z])(?P<month>{'|'.join(_MONTHS)})[a-z]*"
_DATES_WITH_MONTH_NAMES = (
    rf"(?<!\d)(?P<day>\d\d?)[-_. ]?{_MONTH_NAME}[-_., ]*(?P<year>20\d\d)",
    rf"{_MONTH_NAME}[-_. ]?(?P<day>\d\d?)[-_., ]+(?P<year>20\d\d)",
    rf"(?<!\d)(?P<year>20\d\d)[-_. ]?{_MONTH_NAME}[-_. ]?(?P<day>\d\d)",
)
_FRIGATE = re.compile(_DATE + r"/(?P<hour>\d\d)/(?P<camera>[^/]+)/(?P<minute>\d\d)\.(?P<second>\d\d)(?P<zone>)$")
_DAY_OR_MONTH_FIRST = re.compile(r"(?<!\d)[0-3]?\d(?P<dash>[-_. ])[0-3]?\d(?P=dash)20\d\d\D{1,4}\d\d?\D?\d\d[^/]*$")
_PATTERNS = (
    _FRIGATE,
    re.compile(_IN_NAME + r"PXL_" + _DATE + "_" + _TIME + "(?P<zone>)"),  # a Pixel phone, which uses UTC
    *(
        re.compile(_IN_NAME + date + _GAP + _TIME + _MERIDIEM + _ZONE, re.IGNORECASE)
        for date in (_DATE, *_DATES_WITH_MONTH_NAMES)
    ),
    _DAY_OR_MONTH_FIRST,
    # Four digits with no separator are as likely to be a counter as a time.
    re.compile(_IN_NAME + _DATE + _GAP + _HOUR + r"[-_.:h](?P<minute>\d\d)(?!\d)" + _MERIDIEM + _ZONE, re.IGNORECASE),
    re.compile(  # Dahua's cards and FTP uploads, and motionEye
        _DATE + r"/(?:[^/]+/){0,3}(?:\d\d_)?(?P<hour>\d\d)(?P<colon>[-.:])(?P<minute>\d\d)(?P=colon)(?P<second>\d\d)"
        r"(?!\d)" + _IN_NAME
    ),
    re.compile(_DATE + r"/(?P<hour>\d\d)/(?P<minute>\d\d)$"),  # Wyze
    re.compile(r"(?<![^\W_])(?P<unix>1[5-9]\d{8}|2\d{9})(?P<fraction>\d{3})?(?![^\W_])" + _IN_NAME),
)
_CHANNEL = re.compile(r"(?<![a-z])ch(?:annel)?[-_]?\d+", re.IGNORECASE)
_DIRECTIVES = {
    "%Y": r"(?P<year>\d{4})",
    "%y": r"(?P<year>\d\d)",
    "%m": r"(?P<month>\d\d?)",
    "%b": _MONTH_NAME,
    "%d": r"(?P<day>\d\d?)",
    "%H": r"(?P<hour>\d\d?)",
    "%I": r"(?P<hour>\d\d?)",
    "%M": r"(?P<minute>\d\d)",
    "%S": r"(?P<second>\d\d)",
    "%p": r"(?P<meridiem>[ap]m)",
    "%z": rf"(?P<zone>z|{_OFFSET})",
    "%%": "%",
    "*": ".*",
    " ": r"\s",
}
_FIELDS = ("year", "month", "day", "hour", "minute", "second")


class PathTime(NamedTuple):
    time: datetime  # naive unless the path gives its zone
    series: str  # the path without the time, which consecutive files of one camera have in common


def parse_time_zone(name: str | None) -> tzinfo | None:
    """None stands for this host's zone."""
    try:
        return None if name is None else _parse_offset(name) if re.fullmatch(_OFFSET, name) else ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise CommandError(f"--time-zone {name} is unknown. Write it as Europe/Berlin, UTC or +01:00.") from None


def compile_time_format(time_format: str) -> re.Pattern[str]:
    """Translates the value of --time-format."""
    tokens = re.findall(r"%?.", time_format)
    with suppress(KeyError, re.PatternError):
        parts = (_DIRECTIVES[token] if token[0] in "%* " else re.escape(token) for token in tokens)
        pattern = re.compile(r"(?<!\d)" + "".join(parts), re.IGNORECASE)
        if pattern.groupindex.keys() >= set(_FIELDS[:-1]) and ("%I" not in tokens or "%p" in tokens):
            return pattern
    raise CommandError(
        "--time-format needs each of %Y or %y, %m or %b, %d, %H or %I with %p, and %M. It may have %S, %z and *."
    )


def parse_path_time(path: PurePath, time_format: re.Pattern[str] | None = None) -> PathTime | None:
    """The time in the absolute `path`. Raises `CommandError` if it is ambiguous, or does not match `time_format`."""
    text = path.with_suffix("").as_posix()
    for pattern in (time_format,) if time_format else _PATTERNS:
        for match in pattern.finditer(path.as_posix() if time_format else text):
            if pattern is _DAY_OR_MONTH_FIRST:
                raise CommandError(
                    "Its date may have the day or the month first. Give --time-format, such as '%d-%m-%Y %H.%M.%S'."
                )
            with suppress(ValueError):  # digits that are not a time
                return PathTime(_build_time(match.groupdict()), _remove_time(match))
    if time_format:
        raise CommandError("Its path holds no time in the form of --time-format.")
    return None


def find_frigate_camera(path: PurePath) -> str | None:
    return match["camera"] if (match := _FRIGATE.search(path.with_suffix("").as_posix())) else None


def find_camera_glob(path: PurePath) -> str | None:
    """A value of --include that selects the camera or the channel that `path` names, if it names one."""
    if camera := find_frigate_camera(path):
        return f"*/{camera}/*"
    return f"*{match[0]}[!0-9]*" if (match := _CHANNEL.search(path.name)) else None


def resolve_local_time(local_time: datetime, zone: tzinfo | None, estimated_start: float | None = None) -> datetime:
    """Gives `local_time` the offset that `zone` had then. Raises `CommandError` if it had none, or two.

    `estimated_start`, a Unix time, chooses between two if it is close to one of them.
    """
    if local_time.tzinfo:
        return local_time
    timestamps = sorted({local_time.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1)})
    times = [datetime.fromtimestamp(timestamp, UTC).astimezone(zone) for timestamp in timestamps]
    offsets = " or ".join(sorted(f"{candidate:%:z}" for candidate in times))
    if times[0].replace(tzinfo=None) != local_time:
        raise CommandError(
            f"{local_time} was skipped when the clocks went forward in {describe_zone(zone)}. If the recorder's clock "
            f"does not change, give its offset as --time-zone, such as {offsets}."
        )
    if len(times) > 1:
        times = _select_close_times(times, estimated_start)
    if not times:
        raise CommandError(
            f"{local_time} came twice in {describe_zone(zone)}, when the clocks went back. Search this file with "
            f"--time-zone {offsets}; in a directory, select it with --include."
        )
    return times[0]


def describe_zone(zone: tzinfo | None) -> str:
    return str(zone) if zone else f"this host's time zone, {'/'.join(dict.fromkeys(time.tzname))}"


def _select_close_times(times: Sequence[datetime], timestamp: float | None) -> list[datetime]:
    return [item for item in times if timestamp and abs(item.timestamp() - timestamp) < CLOCK_TOLERANCE_SECONDS]


def _build_time(groups: dict[str, str | None]) -> datetime:
    if unix_time := groups.get("unix"):
        if int(unix_time) > time.time() + 86_400:
            raise ValueError("a serial number")
        return datetime.fromtimestamp(int(unix_time), UTC)
    if (month_name := str(groups["month"]).lower()) in _MONTHS:
        groups["month"] = str(_MONTHS.index(month_name) + 1)
    year, month, day, hour, minute, second = (int(groups.get(field) or 0) for field in _FIELDS)
    if (meridiem := groups.get("meridiem")) and hour <= 12:
        hour = hour % 12 + 12 * (meridiem.lower() == "pm")
    zone = None if (zone_text := groups.get("zone")) is None else _parse_offset(zone_text)
    return datetime(year + 2000 * (year < 100), month, day, hour, minute, second, tzinfo=zone)


def _parse_offset(text: str) -> tzinfo:
    """UTC if `text` holds no offset."""
    if not (match := re.search(r"([+-])(\d\d?):?(\d\d)?$", text)):
        return UTC
    return timezone(int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3] or 0)))


def _remove_time(match: re.Match[str]) -> str:
    characters = list(match.string)
    for group in match.re.groupindex.keys() & {*_FIELDS, "fraction", "unix"}:
        for index in range(*match.span(group)):
            characters[index] = ""
    return "".join(characters)

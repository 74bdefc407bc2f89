"""Parses timestamps in common formats into Unix seconds. Ambiguous dates are refused."""

from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd

from gaitdef.traces import TraceError

SECONDS_PER_DAY = 86_400
_DATE_ORDERS = ("dmy", "mdy", "ymd")
_SERIAL_DAY_OF_1970 = 25_569  # spreadsheets and Geolife count days from 30 December 1899
_MIN_SECONDS, _MAX_SECONDS = 315_532_800, 4_102_444_800  # 1980 to 2100: a number is in range under at most one unit
_SHORT_DATE_PATTERN = r"^(\d{1,2})[./-] ?(\d{1,2})[./-] ?(\d{4}|\d{2})\b"
_ZONE_PATTERN = r"(?i)(?:\d:\d\d|T\d{4})[\d:.]*(?: ?[ap]m)? ?(?:Z|UTC|GMT|[+-]\d\d)"


def convert_serial_days(days: np.ndarray) -> np.ndarray:
    """Converts a spreadsheet's day numbers to seconds since 1970."""
    return np.asarray((days - _SERIAL_DAY_OF_1970) * SECONDS_PER_DAY).round()


def parse_times(text: pd.Series, date_order: str | None, timezone: str) -> np.ndarray:
    """Parses `text`, which is indexed by line number, into Unix seconds. A value that is not a time gives NaN."""
    try:
        default_zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise TraceError(f"--timezone {timezone!r} is not a time zone. Give a name such as Europe/Oslo.") from error
    if date_order not in (None, *_DATE_ORDERS):
        raise TraceError(f"--dates takes {', '.join(_DATE_ORDERS)}, not {date_order!r}.")
    seconds = pd.Series(np.nan, text.index)
    is_number = text.str.fullmatch(r"\d+([.,]\d+)?") & ~text.str.fullmatch(r"(19|20)\d{6}(\d{6})?")
    seconds[is_number] = _convert_numbers(text[is_number].str.replace(",", ".").astype(float).to_numpy(), default_zone)
    dates = _normalize_short_dates(text[~is_number], date_order)
    # Drop values that have no year, because pandas would give them today's date.
    dates = dates[dates.str.contains(r"(?:19|20)\d\d|\d[ -][A-Za-z]{3}[ -]\d\d")]
    has_zone = dates.str.contains(_ZONE_PATTERN)
    for subset, zone in ((dates[has_zone], ZoneInfo("UTC")), (dates[~has_zone], default_zone)):
        iso_times = pd.to_datetime(subset, format="ISO8601", utc=True, errors="coerce")
        other_times = pd.to_datetime(subset[iso_times.isna()], format="mixed", utc=True, errors="coerce")  # far slower
        for parsed in (iso_times.dropna(), other_times.dropna()):
            seconds[parsed.index] = _convert_local_times(pd.DatetimeIndex(parsed).tz_localize(None), zone)
    return seconds.to_numpy()


def _convert_local_times(local_times: pd.DatetimeIndex, zone: ZoneInfo) -> np.ndarray:
    # Resolve ambiguous and skipped times at a DST transition arbitrarily: an hour's error does not affect the audit.
    times = local_times.tz_localize(zone, ambiguous=np.zeros(len(local_times), bool), nonexistent="shift_forward")
    return np.asarray((times - pd.Timestamp(0, tz="UTC")).total_seconds())


def _convert_numbers(numbers: np.ndarray, zone: ZoneInfo) -> np.ndarray:
    """Converts Unix time in any unit from seconds to nanoseconds, or a spreadsheet's day numbers in `zone`."""
    seconds = np.full(len(numbers), np.nan)
    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        in_range = _is_in_range(numbers / ticks_per_second)
        seconds[in_range] = numbers[in_range] / ticks_per_second
    local_seconds = convert_serial_days(numbers)
    in_range = _is_in_range(local_seconds)
    seconds[in_range] = _convert_local_times(pd.to_datetime(local_seconds[in_range], unit="s"), zone)
    return seconds


def _is_in_range(seconds: np.ndarray) -> np.ndarray:
    return (seconds >= _MIN_SECONDS) & (seconds < _MAX_SECONDS)


def _normalize_short_dates(text: pd.Series, date_order: str | None) -> pd.Series:
    """Rewrites dates such as 03/01/2001 as ISO 8601, in `date_order` or else the only order that parses them all."""
    short_text = text[text.str.contains(_SHORT_DATE_PATTERN.replace("(\\", "(?:\\"))]
    if short_text.empty:
        return text
    dates = short_text.str.replace(_SHORT_DATE_PATTERN + ".*", r"\1/\2/\3", regex=True)
    distinct_dates = dates.drop_duplicates()
    orders = [date_order] if date_order else _DATE_ORDERS
    parsed = pd.DataFrame({order: _parse_dates(distinct_dates, order) for order in orders})
    parsable = parsed.dropna(how="all")  # the others are bad rows in any order
    consistent = parsable.dropna(axis="columns")
    if consistent.columns.empty or (consistent.nunique(axis="columns") > 1).any():
        line_number = parsable.index[int(parsable.nunique(axis="columns").argmax())]
        raise TraceError(
            f"The order of day, month and year is ambiguous in {text[line_number]!r} on line {line_number}. "
            "Give --dates dmy, mdy or ymd."
        )
    iso_dates = parsed[consistent.columns[0]].dt.strftime("%Y-%m-%d").set_axis(distinct_dates)
    time_of_day = short_text.str.replace(_SHORT_DATE_PATTERN + ",?", "", regex=True)
    return text.mask(text.index.isin(short_text.index), (dates.map(iso_dates).astype("str") + time_of_day).fillna(""))


def _parse_dates(dates: pd.Series, date_order: str) -> pd.Series:
    pattern = "/".join(f"%{field}" for field in date_order)
    with_short_year = pd.to_datetime(dates, format=pattern, errors="coerce")
    return with_short_year.fillna(pd.to_datetime(dates, format=pattern.replace("y", "Y"), errors="coerce"))

"""Infers from file names the order of frames, and whether they belong to one walk."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from gaitdef.model.errors import WalkError

MAX_NAME_LENGTH = 1024  # only the end of a longer one is kept
_IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".pbm", ".ppm")
_NUMBER = re.compile(r"\d{1,20}")
_HASH = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![0-9a-z])(?=\d*[a-f])[0-9a-f]{16,}(?![0-9a-z])")
# A time of day, perhaps after a date, or Unix time; and then a fraction of a second.
_CLOCK = re.compile(
    r"(?<!\d)(?:(?P<unix>\d{10})(?=\D)|(?P<date>20\d\d\D?\d\d\D?\d\d\D{0,4})?"
    r"(?P<hour>[01]\d|2[0-3])\D?(?P<minute>[0-5]\d)\D?(?P<second>[0-5]\d))"
    r"(?P<mark>(?(date)\D?|\D))(?P<fraction>\d{1,9})\D*$"
)
_MAX_STRIDE = 4  # numbers that rise by more than this from frame to frame are ids or times, not frame counts
_MAX_EXTRA_IMAGES = (
    4  # other images tolerated beside the frames; a second walk would have more, even at the slowest rate
)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_IMAGE_EXTENSIONS)


def get_suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def select_frame_files(names: Sequence[str]) -> list[int]:
    """The indices of the files that are frames, omitting a few differently named ones, such as a preview image."""
    patterns = [_NUMBER.sub("#", f"{directory}/{_HASH.sub('', stem)}") for directory, stem in map(_split_path, names)]
    [(main_pattern, count)] = Counter(patterns).most_common(1)
    has_extras = len(names) - count <= min(_MAX_EXTRA_IMAGES, count / 4) and "#" in main_pattern.rpartition("/")[2]
    return [index for index, pattern in enumerate(patterns) if pattern == main_pattern or not has_extras]


def infer_frame_numbers(names: Sequence[str]) -> NDArray[np.float64]:
    """Each file's frame number, counted from 0. If the names imply no order, the upload's order is used."""
    paths = [_split_path(name) for name in names]
    stems, directories = [stem for _, stem in paths], {directory for directory, _ in paths}
    if len(directories) == len(names):  # a directory for each frame
        stems = [f"{directory}/{stem}" for directory, stem in paths]
    elif len(directories) > 1:
        raise _build_several_walks_error(f"The frames lie in {len(directories)} folders")
    if _are_random(stems):
        stems = [_HASH.sub("", stem) for stem in stems]
    if _are_random(stems):
        stems = _strip_random_words(stems)
    if len(set(stems)) == 1:  # unnamed, or named wholly at random
        return np.arange(len(names), dtype=np.float64)
    if (patterns := _count_patterns(stems)) > 1:
        raise _build_several_walks_error(f"The frames are named in {patterns} different ways")
    if (seconds := _parse_clock_times(stems)) is not None:
        return _number_by_time(seconds)
    fields = zip(*([int(digits) for digits in _NUMBER.findall(stem)] for stem in stems), strict=True)
    varying = [field for field in fields if len(set(field)) > 1]
    # Use the first number that varies, which must be unique to each frame. If it repeats, as the take does in
    # 001-nm-02-017, the names are either decimal times or those of several walks.
    if not varying or len(set(varying[0])) < len(names):
        return _number_by_time(_parse_decimal_times(stems))
    first = min(varying[0])
    numbers = np.array([number - first for number in varying[0]], np.float64)
    stride = np.median(np.diff(np.sort(numbers)))
    return numbers if stride <= _MAX_STRIDE else numbers / stride


def _split_path(name: str) -> tuple[str, str]:
    """Split a path into its directory and its lower-case file name without the extension."""
    directory, _, file = name.replace("\\", "/").removeprefix("./").rpartition("/")
    return directory, re.sub(r"\.[a-z][a-z0-9]{1,3}$", "", file.lower())


def _count_patterns(stems: list[str]) -> int:
    return len({_NUMBER.sub("#", stem) for stem in stems})


def _are_random(stems: list[str]) -> bool:
    return _count_patterns(stems) > max(len(stems) / 2, 1)


def _strip_random_words(stems: list[str]) -> list[str]:
    """Keep only the words at each end that follow one pattern in every name."""
    words = [re.split(r"[\W_]+", stem) for stem in stems]
    columns = [
        column
        for side in (words, [stem_words[::-1] for stem_words in words])
        for column in takewhile(lambda column: _count_patterns(list(column)) == 1, zip(*side, strict=False))
    ]
    return ["_".join(kept) for kept in zip(*columns, strict=True)] or [""] * len(stems)


def _parse_clock_times(stems: list[str]) -> NDArray[np.float64] | None:
    """The seconds in names such as 20240305_120059_960, or None if they are not the times of one steady recording."""
    matches = (_CLOCK.search(stem[-64:]) for stem in stems)
    times = [time for time in takewhile(bool, matches) if time]
    if len(times) < len(stems):
        return None
    days = sorted({time["date"] or "" for time in times})
    whole_seconds = np.array(
        [int(time["unix"] or 0) or _to_seconds(time, days.index(time["date"] or "")) for time in times]
    )
    digits = max(len(time["fraction"]) for time in times)
    # Pad digits after a decimal point on the right, so that .4 is four tenths. After any other separator they are a
    # count of units such as milliseconds.
    fractions = [int(time["fraction"].ljust(digits if time["mark"] == "." else 0, "0")) for time in times]
    seconds: NDArray[np.float64] = whole_seconds - whole_seconds.min() + np.array(fractions) / 10**digits
    steps, ticks = np.diff(np.sort(seconds)), np.diff(np.sort(whole_seconds)) > 0
    # Require a steady step across each change of second. Names made of a take and a frame count match the pattern too,
    # but their apparent time jumps when the take changes.
    is_steady = ticks.any() and steps.all() and np.median(steps[ticks]) <= _MAX_STRIDE * np.median(steps)
    return seconds if is_steady else None


def _to_seconds(time: re.Match[str], day: int) -> int:
    return ((day * 24 + int(time["hour"])) * 60 + int(time["minute"])) * 60 + int(time["second"])


def _parse_decimal_times(stems: list[str]) -> NDArray[np.float64]:
    """The decimal times at the end of names such as 1700000000.040. Raises if any is missing or repeated."""
    times = [re.search(r"(\d{1,20}\.\d{1,20})\D{0,20}$", stem) for stem in stems]
    seconds = np.array([float(time[1]) for time in times if time])
    if len(np.unique(seconds)) < len(stems):
        raise _build_several_walks_error("The frames' numbers repeat, or more than one number in their names changes")
    return seconds


def _number_by_time(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    numbers: NDArray[np.float64] = (seconds - seconds.min()) / np.median(np.diff(np.sort(seconds)))
    return numbers.round(2)


def _build_several_walks_error(cause: str) -> WalkError:
    return WalkError(
        "several_walks",
        f"{cause}, so this looks like several walks. Send one walk's frames alone, in one folder, numbered in order.",
    )

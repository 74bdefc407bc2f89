"""The two audits, from fixes to a report that holds only totals, as text or as a plot."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track

from gaitdef.traces import TraceError, link, match
from gaitdef.traces.grid import Area
from gaitdef.traces.releases import find_stay_points, split_releases
from gaitdef.traces.source import Source
from gaitdef.traces.trips import select_fixes, split_trips

_DROPPED_LABELS = {
    "bad_rows": "Bad rows",
    "zero_fixes": "Fixes at (0, 0)",
    "outside_area": "Fixes outside the area",
    "copies_dropped": "Trajectories identical to another user's",
}
_METRIC_LABELS = {
    "top1": "Top-1",
    "top5": "Top-5",
    "macro_f1": "Macro-F1",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
}

_CURVE_CELL_SIZES = (100, 500, 2_000, 10_000, 50_000)  # metres
# The areas to which the two papers crop Geolife, as SOUTH,NORTH,WEST,EAST.
_LINK_AREA, _MATCH_AREA = "39.75,40.10,116.15,116.60", "39,41,115,117"


def format_summary(data: Mapping[str, Any]) -> list[str]:
    """Returns the lines of text that describe a report's `data`."""
    notes = {"outside_area": f" ({data['area']})", "copies_dropped": " (--keep-copies keeps them)"}
    if "first_bad_line" in data:
        notes["bad_rows"] = f" (the first is on line {data['first_bad_line']})"
    lines = [f"Read {data['rows']:,} rows, with positions for {data['users_read']:,} users."]
    for key, label in _DROPPED_LABELS.items():
        if data.get(key):
            lines.append(f"{label} left out: {data[key]:,}{notes.get(key, '')}")
    if data.get("copies_kept"):
        lines.append(f"{_DROPPED_LABELS['copies_dropped']} kept: {data['copies_kept']:,}")
    if "sampled_from" in data:
        lines.append(
            f"Sampled from {data['sampled_from']:,} users (--max-users). Among more, figures tend to be lower."
        )
    keys = (key for key in ("training_trips", "test_trips", "points", "stay_points") if key in data)
    amounts = " and ".join(f"{data[key]:,} {key.replace('_', ' ')}" for key in keys)
    lines.append(f"Audited the {data['users']:,} users with enough data, on {amounts}.")
    if data.get("protocol") == "paper":
        lines.append(
            "--protocol paper uses the true pairing to choose the pairs and the threshold. It does not estimate risk."
        )
    else:
        lines.append(
            f"A blind guess is right {1 / data['users']:.2%} of the time. A better attack may exceed these figures."
        )
    return lines


def format_row(row: Mapping[str, Any]) -> dict[str, str]:
    """Formats a row of a report's `methods` or `curve`, with metrics as percentages."""
    return {
        key: value if key == "method" else _format_cell_size(value) if key == "cell" else f"{value:.1%}"
        for key, value in row.items()
    }


def _format_cell_size(cell_size: float | None) -> str:
    return f"{cell_size:,.0f} m" if cell_size else "as held"


def validate_plot_path(path: Path) -> None:
    """Raises `TraceError` unless `path` has a supported suffix and its directory exists."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes() or not path.parent.is_dir():
        raise TraceError(f"--plot takes a .png, .svg or .pdf file in an existing directory, not {path}.")


def plot_curve(curve: Sequence[Mapping[str, Any]], user_count: int, method: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    sizes = [_format_cell_size(row["cell"]) for row in curve]
    for key, label in _METRIC_LABELS.items():
        if key in curve[0]:
            axes.plot(sizes, [100 * row[key] for row in curve], marker="o", label=label, clip_on=False)
    axes.axhline(100 / user_count, linestyle="--", color="grey", label=f"One guess in {user_count:,}")
    axes.set(
        title=f"Risk by the {method} method",
        xlabel="Side of the cells that positions are rounded to",
        ylabel="%",
        ylim=(0, 100),
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


type Evaluator = Callable[[str, float | None], dict[str, float]]  # from a method and a cell size to metrics


@dataclass(frozen=True)
class Options:
    methods: Sequence[str] = ()
    cell_size: float | None = None
    plot_path: Path | None = None
    area: str | None = None
    keep_copies: bool = False
    max_users: int = 1000
    validation: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        Area.parse(self.area or "all")
        if self.plot_path:
            validate_plot_path(self.plot_path)
        if self.cell_size is not None and not 1 <= self.cell_size <= 1e6:
            raise TraceError(f"--cell takes metres from 1 to 1000000, not {self.cell_size}.")


def resolve_methods(requested: Sequence[str], available: Sequence[str]) -> list[str]:
    """Validates the values of `--method` and expands "all". The first of `available` is the default."""
    if unknown := [name for name in requested if name not in (*available, "all")]:
        raise TraceError(f"There is no method {unknown[0]!r}. --method takes {', '.join(available)}, or all.")
    return list(available if "all" in requested else dict.fromkeys(requested or available[:1]))


def audit_link(source: Source, options: Options, min_trips: int = 10, epochs: int = 8) -> dict[str, Any]:
    fixes, counts = _prepare_fixes(source, options, _LINK_AREA, min_trips)
    trips = split_trips(fixes)
    del fixes  # frees about a gigabyte on Geolife
    if options.validation:
        trips = trips.split_validation()
    training_count, test_count = int(trips.is_training.sum()), int((~trips.is_training).sum())
    data = {**counts, "users": trips.user_count, "training_trips": training_count, "test_trips": test_count}
    evaluate = partial(link.evaluate_linking, trips, seed=options.seed, epochs=epochs)
    return _build_report(evaluate, link.METHODS, options, data)


def audit_match(
    source: Source, options: Options, stays: bool | None = None, alternate: bool = False, protocol: str = "strict"
) -> dict[str, Any]:
    """Audits matching. `stays=None` reduces Geolife alone to stay points, but "strict" gives `profiles` every fix."""
    if protocol == "paper":
        options = replace(options, keep_copies=True)
    fixes, counts = _prepare_fixes(source, options, _MATCH_AREA, 1)
    use_stays = source.is_geolife if stays is None else stays
    split_by_file = source.is_geolife and protocol == "strict"
    if not split_by_file:
        fixes = find_stay_points(fixes, "user") if use_stays else fixes.drop(columns="file", errors="ignore")
    releases = split_releases(fixes, alternate)
    del fixes
    if options.validation:
        releases = releases.split_validation(alternate)
    profile_releases = releases
    data = {**counts, "protocol": protocol, "users": releases.user_count}
    if use_stays and split_by_file:
        # A stay can span two files, so stay points are found after the split.
        releases = replace(releases, fixes=find_stay_points(releases.fixes, "trace"))
        if stays:
            profile_releases = releases
        else:
            data["points"] = len(profile_releases.fixes)
    data["stay_points" if use_stays else "points"] = len(releases.fixes)
    window_hours = 4 if use_stays or source.is_geolife else 3

    def evaluate_method(method: str, cell_size: float | None) -> dict[str, float]:
        inputs = profile_releases if method == "profiles" else releases
        return match.evaluate_matching(inputs, method, cell_size, options.seed, window_hours, protocol)

    return _build_report(evaluate_method, match.METHODS, options, data)


def _prepare_fixes(
    source: Source, options: Options, geolife_area: str, min_trajectories: int
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Filters `source` and samples `options.max_users` users. Returns their fixes, and the counts for the report."""
    area = options.area or (geolife_area if source.is_geolife else "all")
    fixes, counts = select_fixes(source.fixes, Area.parse(area), min_trajectories, options.keep_copies)
    users = fixes["user"].unique()
    if len(users) > options.max_users:
        fixes = fixes[fixes["user"].isin(np.random.default_rng(options.seed).choice(users, options.max_users, False))]
        counts["sampled_from"] = len(users)
    return fixes, {**source.counts, **counts, "area": area}


def _build_report(
    evaluate: Evaluator, available_methods: Sequence[str], options: Options, data: dict[str, Any]
) -> dict[str, Any]:
    """Runs each method. The report's top-level metrics and its curve are those of the first method."""
    methods = resolve_methods(options.methods, available_methods)
    metrics = {method: evaluate(method, options.cell_size) for method in _track_progress(methods, "Methods")}
    rows = [{"method": method, **metrics[method]} for method in methods]
    report: dict[str, Any] = {**rows[0], "cell": options.cell_size, "methods": rows, "data": data}
    if options.plot_path:
        sizes = [size for size in _CURVE_CELL_SIZES if size > (options.cell_size or 0)]
        coarser = [{"cell": size, **evaluate(methods[0], size)} for size in _track_progress(sizes, "Coarser cells")]
        report["curve"] = [{"cell": options.cell_size, **metrics[methods[0]]}, *coarser]
        plot_curve(report["curve"], data["users"], methods[0], options.plot_path)
    return report


def _track_progress[Item](items: Sequence[Item], description: str) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)

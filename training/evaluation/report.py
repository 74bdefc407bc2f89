"""Tables and plots of an evaluation and of a calibration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.table import Table


def build_tables(result: dict[str, Any]) -> list[Table]:
    cases = result["cases"]
    summary = Table("Case", "Probes", "Rank-1", "Rank-5", "mAP", "Missed at 1% false matches", box=None)
    summary.title = "Searching every other camera at once, %" if any(case["views"] for case in cases.values()) else "%"
    for name, case in cases.items():
        metrics = case["rank"][1], case["rank"][5], case["map"], case["misses"][1.0]
        summary.add_row(name, str(case["probes"]), *(f"{metric:.1f}" for metric in metrics))
    views = sorted({view for case in cases.values() for view in case["views"]})
    if not views:
        return [summary]
    by_view = Table("Case", *views, "Mean", title="Rank-1 by probe view, one gallery view at a time, %", box=None)
    for name, case in cases.items():
        cells = [f"{case['views'][view]:.1f}" if view in case["views"] else "" for view in views]
        by_view.add_row(name, *cells, f"{case['rank1']:.1f}")
    by_view.add_row("Mean", *[""] * len(views), f"{result['mean']:.1f}")
    return [by_view, summary]


def plot_evaluation(result: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = {
        "rank": ("Rank", "Probes found, %", "linear"),
        "misses": ("Strangers named, %", "Known people missed, %", "log"),
        "views": ("Probe view", "Rank-1, %", "linear"),
    }
    panels = {key: panel for key, panel in panels.items() if any(case[key] for case in result["cases"].values())}
    for axes, (key, (x_label, y_label, scale)) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.set(xlabel=x_label, ylabel=y_label, xscale=scale)
        for name, case in result["cases"].items():
            axes.plot(list(case[key]), list(case[key].values()), marker=".", label=name)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)


def plot_trade_off(calibration: Mapping[str, Any], path: Path) -> None:
    targets, strangers, known = (
        [100 * row[name] for row in calibration["trade_off"]] for name in ("target", "strangers_named", "known_named")
    )
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"On the calibration's own {calibration['people']} people")
    known_axes, stranger_axes = figure.subplots(1, 2)
    known_axes.plot(targets, known, marker=".")
    known_axes.set(ylabel="Enrolled people named correctly, %")
    stranger_axes.plot(targets, strangers, marker=".", label="Measured")
    stranger_axes.plot(targets, targets, linestyle="--", color="grey", label="Promised at most")
    stranger_axes.set_yscale("symlog", linthresh=targets[0])
    stranger_axes.set(ylabel="Strangers named, %", ylim=(0, 100))
    for axes in (known_axes, stranger_axes):
        axes.axvspan(targets[0], 100 * calibration["resolution"], color="grey", alpha=0.15, label="Extrapolated")
        axes.set(xlabel="False-match target, %", xscale="log")
        axes.grid(alpha=0.3)
    stranger_axes.legend()
    figure.savefig(path, dpi=120)

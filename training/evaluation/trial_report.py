"""A trial's tables, and its report as one HTML file with inline SVG plots."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from gaitdef.gallery.scoring.trial_advice import MIN_PEOPLE
from gaitdef.gallery.scoring.trial_results import (
    AdaptationStep,
    TrialAdvice,
    TrialBudget,
    TrialFigures,
    TrialResults,
    format_rate,
)


class Table(NamedTuple):
    title: str
    rows: list[dict[str, str]]  # cells by heading


def add_command_advice(
    results: TrialResults, skipped: Sequence[str], *, is_model_adapted: bool, is_adapting: bool
) -> None:
    """Appends the advice that depends on the command's files and options."""
    if skipped:
        detail = f"Skipped clips are in no figure: {len(skipped)} in all. The first is {skipped[0]}"
        results.advice.append(TrialAdvice(code="clips_skipped", detail=detail))
    if is_model_adapted:
        detail = (
            "This model is adapted. If it was adapted on these people, the figures are too good: use --out instead."
        )
        results.advice.append(TrialAdvice(code="adapted_model", detail=detail))
    elif not is_adapting and sum(camera.people >= MIN_PEOPLE for camera in results.cameras.values()) > 1:
        detail = "Run this again with --out site.safetensors, which may name more people between cameras."
        results.advice.append(TrialAdvice(code="adapt_model", detail=detail))


def describe_method(results: TrialResults, *, is_held_out: bool) -> str:
    pass_count = sum(camera.passes for camera in results.cameras.values())
    return (
        f"{pass_count} passes of {len(results.people)} people, each searched for on its own at a false match target "
        f"of {100 * results.false_match_target:g}%. Brackets are 95% confidence intervals over people."
        + " The figures are the adapted model's, on people whom its fit left out."
        * is_held_out
    )


def build_tables(results: TrialResults, before: TrialResults | None, steps: Sequence[AdaptationStep]) -> list[Table]:
    """`before` has the unadapted model's results, if `results` are the adapted model's."""
    cameras = [
        {
            "camera": name,
            "people": str(camera.people),
            "passes": str(camera.passes),
            "refused": str(sum(camera.refused.values())),
            **_format_figures(camera),
            "named from other cameras": format_rate(
                camera.from_other_cameras.named if camera.from_other_cameras else None
            ),
        }
        for name, camera in results.cameras.items()
    ]
    budgets = [
        {
            "camera": name,
            "budget": f"{budget.budget:g}",
            "target": f"{100 * budget.false_match_target:.2g}%",
            "named": format_rate(budget.named),
            "false sightings a day": _format_false_sightings(budget),
        }
        for name, camera in results.cameras.items()
        for budget in camera.budgets
    ]
    pairs = [
        {
            "enrolled from": pair.enrolling,
            "searched from": pair.searching,
            **({"before adapting": format_rate(before.pairs[index].named)} if before else {}),
            **_format_figures(pair),
            "named by budget": _format_named_by_budget(pair),
        }
        for index, pair in enumerate(results.pairs)
    ]
    people = [
        {
            "person": name,
            "named": f"{person.named.count} of {person.named.total}" if person.named else "-",
            "named by budget": _format_named_by_budget(person),
            **{
                f"at {camera}": f"{coverage.named} of {coverage.searched}" if coverage.passes else "no clip"
                for camera, coverage in person.cameras.items()
            },
            "confused with": ", ".join(person.confused_with) or "-",
        }
        for name, person in results.people.items()
    ]
    adaptation = [
        {"step": step.step.replace("_", " "), "used": "yes" if step.is_used else "no", "why": step.detail}
        for step in steps
    ]
    budget_names = " / ".join(f"{budget.budget:g}" for budget in results.overall.budgets)
    tables = [
        Table("Each camera, with people enrolled from every camera", cameras),
        Table(f"Each budget, if {results.traffic:,.0f} strangers pass the camera in a day", budgets),
        Table(f"Each pair of cameras, with budgets of {budget_names}", pairs if len(cameras) > 1 else []),
        Table("Each person, enrolled from every camera", people),
        Table("Adaptation", adaptation),
    ]
    return [table for table in tables if table.rows]


def render_report(
    results: TrialResults, before: TrialResults | None, steps: Sequence[AdaptationStep], skipped: Sequence[str]
) -> str:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters["rate"] = format_rate
    return environment.get_template("trial_report.html").render(
        results=results,
        before=before,
        tables=build_tables(results, before, steps),
        method=describe_method(results, is_held_out=before is not None),
        skipped=skipped,
        now=datetime.now(UTC),
        version=version("gaitdef"),
    )


def _format_figures(figures: TrialFigures) -> dict[str, str]:
    return {
        "named": format_rate(figures.named),
        "misnamed": str(figures.misnamed),
        "strangers named": format_rate(figures.strangers_named),
    }


def _format_named_by_budget(figures: TrialFigures) -> str:
    return " / ".join(f"{budget.named.share:.0%}" for budget in figures.budgets if budget.named) or "-"


def _format_false_sightings(budget: TrialBudget) -> str:
    if budget.false_sightings_per_day is None:
        return "-"
    return (
        f"{budget.false_sightings_per_day:,.1f} ({budget.false_sightings_low:,.0f}-{budget.false_sightings_high:,.0f})"
    )

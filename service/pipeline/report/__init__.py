"""A search or a comparison as one self-contained HTML file. It is made for the caller, and not kept."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING

from gaitdef.service.pipeline.stages import Run
from gaitdef.service.schemas.requests import WalkOptions
from gaitdef.service.schemas.responses import CompareReply, SearchReply

if TYPE_CHECKING:
    from jinja2 import Environment


def render_search_report(run: Run[WalkOptions], gallery: str, results: Sequence[SearchReply]) -> str:
    return _render_template("search.html", run, gallery=gallery, results=results)


def render_comparison_report(runs: Mapping[str, Run[WalkOptions]], result: CompareReply) -> str:
    clips = [(side.upper(), getattr(result, side), run) for side, run in runs.items()]
    return _render_template("comparison.html", runs["a"], result=result, clips=clips)


def _render_template(template: str, run: Run[WalkOptions], **values: object) -> str:
    metadata = {"asked": run.event(), "now": datetime.now(UTC), "version": version("gaitdef")}
    model = {"model": run.service.embedder.describe(), "calibration": run.service.calibration}
    return _get_environment().get_template(template).render(run=run, **metadata, **model, **values)


@cache
def _get_environment() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters["odds"] = _format_odds
    return environment


def _format_odds(probability: float | None) -> str:
    if probability is None:
        return "unknown"
    if probability < 1e-4:  # no calibration can tell smaller probabilities apart
        return "under 1 in 10,000"
    return "over 1 in 2" if probability > 0.5 else f"1 in {float(f'{1 / probability:.2g}'):,g}"

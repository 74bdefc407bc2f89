"""A trial's results, as its JSON has them, and their confidence intervals. docs/trial.md explains each figure."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field

StepName = Literal["calibration", "camera_means", "head"]
AdviceCode = Literal[
    "too_few_people",
    "strangers_named",
    "people_confused",
    "move_camera",
    "enrol_from_camera",
    "enrol_again",
    "single_clip",
    "budget_too_strict",
    "clips_skipped",
    "sampled_gallery",
    "adapt_model",
    "adapted_model",
]


class TrialRate(BaseModel):
    """`count` of `total` searches, with a 95% confidence interval over people."""

    count: int
    total: int
    share: float
    low: float
    high: float


class TrialBudget(BaseModel):
    budget: float = Field(description="The accepted number of false sightings a day.")
    false_match_target: float
    named: TrialRate | None
    false_sightings_per_day: float | None = Field(description="If everyone who passes is a stranger.")
    false_sightings_low: float | None
    false_sightings_high: float | None


class TrialFigures(BaseModel):
    """The searches of one gallery. A rate is null if there was nothing to search."""

    named: TrialRate | None = Field(description="Enrolled people's passes. A refused pass counts as not named.")
    misnamed: int = Field(description="Enrolled people's passes that were given another person's name.")
    strangers_named: TrialRate | None = Field(description="The same passes, each with its own person not enrolled.")
    budgets: list[TrialBudget]


class TrialPair(TrialFigures):
    enrolling: str
    searching: str


class TrialCamera(TrialFigures):
    """A searching camera, against walks that were enrolled from every camera."""

    people: int
    passes: int
    refused: dict[str, int] = Field(description="Passes that cannot be searched for, by code.")
    degraded: int
    from_other_cameras: TrialFigures | None = Field(description="Against walks from the other cameras alone.")


class TrialCoverage(BaseModel):
    """One person's passes at one camera."""

    passes: int
    enrolled: int
    searched: int = Field(description="Passes for which the person had another enrolled walk.")
    named: int


class TrialPerson(TrialFigures):
    cameras: dict[str, TrialCoverage]
    confused_with: list[str] = Field(description="The other people whose names this person's passes were given.")


class TrialAdvice(BaseModel):
    code: AdviceCode
    detail: str
    camera: str | None = None
    person: str | None = None


class TrialResults(BaseModel):
    model: str
    false_match_target: float = Field(description="For every figure outside `budgets`.")
    traffic: float = Field(description="The people who pass one camera in a day, which sets each budget's target.")
    has_enough_people: bool
    overall: TrialFigures
    cameras: dict[str, TrialCamera]
    pairs: list[TrialPair]
    people: dict[str, TrialPerson]
    advice: list[TrialAdvice]


class AdaptationStep(BaseModel):
    step: StepName
    is_used: bool
    detail: str
    before: TrialFigures | None = None
    after: TrialFigures | None = None  # on held-out people


def estimate_rate(outcomes: ArrayLike, people: Sequence[str]) -> TrialRate | None:
    """The share of `outcomes` that are true. `people` gives the person of each, and is empty if there are none.

    One person's outcomes are correlated, so people are the sampling unit. Two pseudo-people are added, one always true
    and one always false, as in the Agresti-Coull interval. Without them, no error among few people would give an
    interval of zero width.
    """
    if not people:
        return None
    indices = np.unique_inverse(people).inverse_indices
    totals, counts = np.bincount(indices), np.bincount(indices, np.asarray(outcomes, np.float64))
    count, mean_total = round(counts.sum()), totals.mean()
    low, high = compute_interval(np.r_[counts, mean_total, 0], np.r_[totals, mean_total, mean_total])
    share = count / len(people)
    return TrialRate(
        count=count, total=len(people), share=share, low=max(min(low, share), 0), high=min(max(high, share), 1)
    )


def compute_interval(sums: ArrayLike, totals: ArrayLike, confidence: float = 0.95) -> tuple[float, float]:
    """The cluster-robust t interval of `sum(sums) / sum(totals)`, given one value of each for each person."""
    from scipy.special import stdtrit  # SciPy is slow to import

    sums, totals = np.asarray(sums, np.float64), np.asarray(totals, np.float64)
    ratio, person_count = sums.sum() / totals.sum(), len(totals)
    standard_error = (sums - ratio * totals).std(ddof=1) / totals.mean() / math.sqrt(person_count)
    half_width = stdtrit(person_count - 1, (1 + confidence) / 2) * standard_error
    return float(ratio - half_width), float(ratio + half_width)


def format_rate(rate: TrialRate | None) -> str:
    """Such as "56% (35-72)". A share under 10% has one decimal place."""
    if rate is None:
        return "-"
    return f"{rate.share:.{int(0 < rate.share < 0.1)}%} ({100 * rate.low:.0f}-{100 * rate.high:.0f})"

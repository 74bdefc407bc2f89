"""Decides whether a search is a match and, if it is not, gives the reason. docs/decisions.md explains the rule.

`decide_match` judges one pass from its search, and `combine_decisions` gives the final answer for all of a person's
passes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

from gaitdef.gallery.index.nearest import Neighbour, NeighbourSearch
from gaitdef.gallery.scoring.agreement import PassScore, has_several_people
from gaitdef.gallery.scoring.calibration import Calibration, is_degraded
from gaitdef.gallery.scoring.score import COHORT_SIZE, Scorer

DEFAULT_TARGET = 0.01  # the accepted false match rate for each search
NEIGHBOURS_USED = COHORT_SIZE + 2  # by a decision: the nearest person, the runner-up, and the runner-up's cohort
_WEAK_MATCH_PROBABILITY = 0.25  # a failed search with a lower false match probability is a `weak_match`
# A match is ambiguous if the two nearest people's distances differ by a fraction smaller than this many times
# `Tail.scale`.
_MARGIN_FACTOR = 2

PassReason = Literal[
    "no_one_close", "weak_match", "ambiguous", "resembles_many", "degraded_walk", "empty_gallery", "uncalibrated"
]
Reason = PassReason | Literal["different_people"]
REMEDIES: dict[Reason, str] = {
    "no_one_close": "No one enrolled walks like this. If this person is enrolled, add a walk from this camera.",
    "weak_match": "Someone is close, but a stranger could be as close. Send a longer walk, or enrol the person from "
    "this camera and in these clothes.",
    "ambiguous": "Two people are about equally close. Send another walk, and check that they are not one person "
    "enrolled twice.",
    "resembles_many": "Several people are nearly as close as the nearest. Send a longer walk, seen from the side.",
    "degraded_walk": "The walk's quality is too low to tell. Check that the masks show one whole person.",
    "different_people": "The passes show more than one person. Choose one with `point`, or use /tracks for each.",
    "empty_gallery": "No one is enrolled in this gallery. Enrol someone first.",
    "uncalibrated": "The model has no calibration, so it names no one. Run `gaitdef calibrate`.",
}


@dataclass(frozen=True)
class Decision:
    match: Neighbour | None
    reason: PassReason | None = None  # why there is no match
    probabilities: Mapping[str, float] = field(default_factory=dict)  # of a false match, by subject id
    degraded: bool = False  # the probe's quality is low
    cohort_ratio: float | None = None  # see `Scorer.compute_cohort_ratio`


class CombinedProbability(NamedTuple):
    best: int  # the index of the pass that represents them all
    false_match_probability: float | None  # over all the passes
    is_named: bool


@dataclass(frozen=True)
class Conclusion:
    best: int  # the index of the pass whose candidates are reported
    match: Neighbour | None
    reason: Reason | None  # why there is no match
    # The false match probability of each of that pass's candidates. Empty if the gallery is empty or the model is
    # uncalibrated.
    probabilities: list[float]


def decide_match(
    search: NeighbourSearch,
    magnitude: float,
    impostor_scales: Mapping[str, float],
    calibration: Calibration | None,
    target: float,
    others: Sequence[Neighbour] = (),
) -> Decision:
    """Decide whether the claimed person, or else the nearest, is a match.

    That person and each of the `others` get a false match probability. `magnitude` is the probe's. `impostor_scales`
    is keyed by walk id, and must include each such person's nearest walk.
    """
    if not search.neighbours:
        return Decision(None, "empty_gallery")
    if calibration is None:
        return Decision(None, "uncalibrated")
    best, scorer = search.claimed or search.neighbours[0], Scorer(calibration, search.people, search.walks)
    probabilities, probability = {}, 0.0
    # Keep a running maximum, so that a later candidate is never reported as the likelier match.
    for person in (best, *others):
        scale, cohort_distances = impostor_scales[person.walk_id], get_cohort_distances(person, search)
        probability = max(probability, scorer.compute_probability(person.distance, scale, cohort_distances))
        probabilities[person.subject_id] = probability
    scale, cohort_distances = impostor_scales[best.walk_id], get_cohort_distances(best, search)
    reason = _find_rejection_reason(best.distance, scale, cohort_distances, scorer, target)
    if (degraded := is_degraded(magnitude, calibration)) and reason in ("no_one_close", "weak_match"):
        reason = "degraded_walk"  # a degraded probe is also far from its own person's walks
    cohort_ratio = scorer.compute_cohort_ratio(best.distance, scale, cohort_distances)
    return Decision(None if reason else best, reason, probabilities, degraded, cohort_ratio)


def combine_decisions(
    passes: Sequence[PassScore],
    decisions: Sequence[Decision],
    calibration: Calibration | None,
    target: float,
    *,
    is_grouped: bool = False,
) -> Conclusion:
    """Combine the `decisions`, one for each pass, into the final answer.

    `is_grouped` says that the passes are already known to show one person.
    """
    best, probability, is_named = combine_probabilities(passes, target)
    decision = decisions[best]
    # Multiply the other candidates' probabilities by the number of passes (a Bonferroni correction). Then take a
    # running maximum, so that no candidate is reported as a likelier match than the one before.
    others = [min(1.0, len(passes) * value) for value in decision.probabilities.values()][1:]
    probabilities = [] if probability is None else list(accumulate([probability, *others], max))
    if not is_grouped and has_several_people(passes, calibration):
        return Conclusion(best, None, "different_people", probabilities)
    if not is_named:
        return Conclusion(best, None, decision.reason or "weak_match", probabilities)
    return Conclusion(best, decision.match, None, probabilities)


def combine_probabilities(passes: Sequence[PassScore], target: float) -> CombinedProbability:
    """Combine the passes' false match probabilities by Simes's rule, so that extra passes do not help an impostor."""
    values = [1.0 if score.false_match_probability is None else score.false_match_probability for score in passes]
    best = min(range(len(passes)), key=lambda index: (not passes[index].is_named, values[index]))
    if passes[best].false_match_probability is None:
        return CombinedProbability(best, None, False)
    subject = passes[best].nearest_subject
    ranked = sorted(
        value if score.nearest_subject == subject else 1 for score, value in zip(passes, values, strict=True)
    )
    probability = min(len(ranked) * value / rank for rank, value in enumerate(ranked, 1))
    return CombinedProbability(best, probability, passes[best].is_named and probability <= target)


def get_cohort_distances(person: Neighbour, search: NeighbourSearch) -> list[float]:
    """The distances of the nearest other people, who form this person's cohort."""
    return [other.distance for other in search.neighbours[:NEIGHBOURS_USED] if other.subject_id != person.subject_id]


def _find_rejection_reason(
    distance: float, impostor_scale: float, cohort_distances: list[float], scorer: Scorer, target: float
) -> PassReason | None:
    """The reason to reject the candidate at this distance, or None if they are a match."""
    probability = scorer.compute_probability(distance, impostor_scale, cohort_distances)
    if scorer.compute_probability(distance, impostor_scale) > target:
        return "weak_match" if probability < _WEAK_MATCH_PROBABILITY else "no_one_close"
    if cohort_distances:
        runner_up, calibration = cohort_distances[0], scorer.calibration
        # Scale the margin by at least the typical genuine distance. A person's own walks vary by that much, however
        # near the runner-up happens to be.
        margin = _MARGIN_FACTOR * calibration.tail.scale * max(runner_up, calibration.own * impostor_scale)
        if scorer.compute_probability(runner_up, impostor_scale, cohort_distances[1:]) <= target:
            # Double the margin if the runner-up would also match, since they may be the same person enrolled twice.
            margin *= 2
        if runner_up - distance < margin:
            return "ambiguous"
    return "resembles_many" if probability > target else None

"""Detects risks of false matches: suspect enrolments, and drift of a source's scores from the calibration."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple

import numpy as np

from gaitdef.gallery.embedding import Embedding, Reference, compute_distances
from gaitdef.gallery.index.nearest import NeighbourSearch
from gaitdef.gallery.scoring.calibration import Calibration, is_degraded
from gaitdef.gallery.scoring.decision import DEFAULT_TARGET, Decision
from gaitdef.gallery.scoring.score import Scorer

Code = Literal["resembles_other", "resembles_many", "unlike_own", "degraded", "earlier_segmenter"]
IMPOSTOR_RANK = 3  # low enough in the ranking to have little variance, and to skip one look-alike

Sign = Literal["strangers_nearer", "matches_farther", "often_degraded", "often_refused"]
RECORDED_DISTANCE_COUNT = IMPOSTOR_RANK + 1
MIN_SEARCHES = 20  # searches needed before drift is reported
_FREQUENT_SHARE = 0.2
# The fall in impostors' log distance that counts as drift, in units of `Tail.scale`. It raises the false match rate at
# a fixed threshold by a factor of four or five.
_DRIFT_THRESHOLD = 1.5


# Signs that an enrolled walk will cause wrong names. They need manual review, so none is a refusal.


class Flag(NamedTuple):
    code: Code
    subject_id: str | None = None  # whom the walk resembles
    distance: float | None = None


def flag_walk(
    walk: Reference, own: Sequence[Embedding], others: NeighbourSearch, calibration: Calibration
) -> list[Flag]:
    """`own` are the subject's other walks, and `others` is a search for this one among everyone else."""
    flags, scorer = [], Scorer(calibration, max(others.people, 1), max(others.walks, 1))
    distances, scale = [person.distance for person in others.neighbours], walk.impostor_scale
    if distances and scorer.compute_probability(distances[0], scale, distances[1:]) <= DEFAULT_TARGET:
        flags.append(Flag("resembles_other", others.neighbours[0].subject_id, distances[0]))
    if len(distances) >= IMPOSTOR_RANK:
        distance = distances[IMPOSTOR_RANK - 1]
        if scorer.compute_probability(distance, scale) <= DEFAULT_TARGET:
            flags.append(Flag("resembles_many", distance=distance))
    if own:
        distance = float(compute_distances(walk.embedding, np.array(own)).min())
        # Omit the nearest other person: if the walk is mislabelled, or its person enrolled twice, they are no impostor.
        if Scorer(calibration).compute_score(distance, scale, distances[1:]) > 1:
            flags.append(Flag("unlike_own", distance=distance))
    if is_degraded(walk.magnitude, calibration):
        flags.append(Flag("degraded"))
    return flags


# Detects when a source's scores drift away from the calibration. It needs no labels.
# Whoever a probe belongs to, the candidates a few ranks down are impostors. If they come nearer than the calibration
# predicts, the false match rate is probably above its target too.


@dataclass(frozen=True)
class SearchScores:
    """One search, as the audit log keeps it. Distances are in impostor scales, so a new calibration applies."""

    people: int  # in the gallery, not counting the match
    walks: int
    rank: int
    stranger: float | None  # the distance of the impostor at `rank`
    match: float | None
    degraded: bool


@dataclass(frozen=True)
class Drift:
    searches: int
    matched: int
    refused: int
    degraded: int
    stranger_distance: float | None
    match_distance: float | None
    drift: list[Sign] | None


def summarise_search(search: NeighbourSearch, impostor_scales: Mapping[str, float], decision: Decision) -> SearchScores:
    """Summarise a search for the audit log.

    `impostor_scales` is keyed by walk id, and must cover the match and the first `RECORDED_DISTANCE_COUNT` neighbours.
    """
    match = decision.match
    strangers = [person for person in search.neighbours[:RECORDED_DISTANCE_COUNT] if person != match][:IMPOSTOR_RANK]
    people = search.people - bool(match)
    return SearchScores(
        people=people,
        walks=round(search.walks * people / max(search.people, 1)),
        rank=len(strangers),
        stranger=strangers[-1].distance / impostor_scales[strangers[-1].walk_id] if strangers else None,
        match=match.distance / impostor_scales[match.walk_id] if match else None,
        degraded=decision.degraded,
    )


def assess_drift(answered: Sequence[SearchScores], refused: int, calibration: Calibration) -> Drift:
    strangers = [
        search.stranger / _predict_impostor_distance(search, calibration)
        for search in answered
        # Skip rank 1 of a search with no match: it may be the probe's own person, unrecognised.
        if search.stranger is not None and (search.match is not None or search.rank > 1)
    ]
    matches = [search.match / calibration.own for search in answered if search.match is not None]
    searches, degraded = len(answered) + refused, sum(search.degraded for search in answered)
    min_stranger_distance = math.exp(-_DRIFT_THRESHOLD * calibration.tail.scale)
    threshold = Scorer(calibration).compute_threshold(DEFAULT_TARGET, 1) / calibration.own
    max_match_distance = (1 + max(threshold, 1)) / 2  # halfway from a typical genuine distance to the match threshold
    signs: dict[Sign, bool] = {
        "strangers_nearer": len(strangers) >= MIN_SEARCHES and median(strangers) < min_stranger_distance,
        "matches_farther": len(matches) >= MIN_SEARCHES and median(matches) > max_match_distance,
        "often_degraded": len(answered) >= MIN_SEARCHES and degraded > _FREQUENT_SHARE * len(answered),
        "often_refused": refused > _FREQUENT_SHARE * searches,
    }
    return Drift(
        searches=searches,
        matched=len(matches),
        refused=refused,
        degraded=degraded,
        stranger_distance=median(strangers) if strangers else None,
        match_distance=median(matches) if matches else None,
        drift=[sign for sign, is_present in signs.items() if is_present] if searches >= MIN_SEARCHES else None,
    )


def _predict_impostor_distance(search: SearchScores, calibration: Calibration) -> float:
    """The median impostor distance that the calibration predicts at this search's rank."""
    share = (search.rank - 0.3) / (search.people + 0.4)  # the median of that order statistic
    # Use odds in place of the share. This extends the tail's power law to the middle of the distribution, as a
    # log-logistic distribution.
    odds = share / (1 - share)
    return calibration.tail.compute_quantile(
        odds * search.people / calibration.compute_effective_size(search.people, search.walks)
    )

"""Adapts a model to a site, keeping each step only if it is better on people whom its fit left out.

People are split into folds. A distance between two people comes from camera means that omit both their folds, and a
probe's threshold from a fit that omits its fold. docs/trial.md explains the steps.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations, combinations_with_replacement, permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from rich.progress import track

from gaitdef.gallery.embedding import Floats, compute_distance_matrix
from gaitdef.gallery.scoring.adaptation import Centring, encode_adaptation
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.scoring.decision import DEFAULT_TARGET
from gaitdef.gallery.scoring.score import COHORT_SHARE
from gaitdef.gallery.scoring.trial import (
    UNTAGGED,
    Comparisons,
    Outcome,
    RefusedPass,
    SiteTrial,
    TrialWalk,
    group_by_camera,
    summarise_outcomes,
)
from gaitdef.gallery.scoring.trial_advice import MIN_PEOPLE
from gaitdef.gallery.scoring.trial_results import AdaptationStep, StepName, TrialFigures, compute_interval, format_rate
from gaitdef.training.calibration.calibrate import fit_search_rate
from gaitdef.training.calibration.pair_tails import Cameras, TailFitter, build_tail
from gaitdef.training.data.datasets import console

MIN_HEAD_PEOPLE = 20
_MAX_FOLDS = 12
_MAX_SINGLE_GALLERIES = 12
_WHITENING_SHRINKAGE = 3  # times the mean variance, added to the variance in every direction


class AdaptedSite(NamedTuple):
    calibration: Calibration  # fitted on everyone
    comparisons: Comparisons  # of held-out people
    steps: list[AdaptationStep]


def adapt_to_site(
    walks: Sequence[TrialWalk], refusals: Sequence[RefusedPass], unadapted: Comparisons, conditions: Floats
) -> AdaptedSite:
    """`unadapted` are the comparisons of `walks` with no adaptation, and `conditions` the model's directions."""
    fitter = SiteFitter(walks, refusals, conditions)
    calibration = unadapted.calibrations[0].model_copy(update={"adaptation": None})
    site = fitter.try_calibration(AdaptedSite(calibration, unadapted, []))
    calibrated = site.comparisons
    site = fitter.try_centring(site, calibrated, "camera_means")
    return fitter.try_centring(site, calibrated, "head")


class SiteFitter:
    def __init__(self, walks: Sequence[TrialWalk], refusals: Sequence[RefusedPass], conditions: Floats) -> None:
        self._walks, self._refusals, self._conditions = walks, refusals, conditions
        names, self._people = np.unique_inverse([walk.person for walk in walks])
        self._person_count, self._fold_count = len(names), min(len(names), _MAX_FOLDS)
        self._folds = np.random.default_rng(0).permutation(len(names))[self._people] % self._fold_count
        self._embeddings = np.array([walk.reference.embedding for walk in walks])
        self._suppressed = Centring(conditions, {}).suppress_conditions(self._embeddings)
        # A mean of few people would be close to one person's embedding, so such a camera gets none.
        self._indices = {
            camera: np.array(indices)
            for camera, indices in group_by_camera(walks).items()
            if camera != UNTAGGED and len(set(self._people[indices])) >= MIN_PEOPLE
        }

    def try_calibration(self, site: AdaptedSite) -> AdaptedSite:
        """Tightens the calibration if strangers exceed the target at their own camera. Few people never loosen it."""
        before = self._measure_same_cameras(site.comparisons)
        if self._person_count < MIN_PEOPLE or not before.strangers_named:
            return _skip_step(site, "calibration", f"It needs {MIN_PEOPLE} people who share a camera.")
        if before.strangers_named.share <= DEFAULT_TARGET:
            return _skip_step(site, "calibration", "Strangers are within the target at their own camera.", before)
        by_fold = [self._tighten_calibration(site, fold) for fold in range(self._fold_count)]
        comparisons = replace(site.comparisons, calibrations=[by_fold[fold] for fold in self._folds])
        after = self._measure_same_cameras(comparisons)
        assert after.strangers_named
        change = (
            f"strangers named go from {format_rate(before.strangers_named)} to {format_rate(after.strangers_named)}"
        )
        if after.strangers_named.share >= before.strangers_named.share:
            return _skip_step(site, "calibration", f"A stricter rule is no better: {change}.", before, after)
        detail = f"With a stricter rule, {change}."
        step = AdaptationStep(step="calibration", is_used=True, detail=detail, before=before, after=after)
        return AdaptedSite(self._tighten_calibration(site, None), comparisons, [*site.steps, step])

    def try_centring(self, site: AdaptedSite, unadapted: Comparisons, step: StepName) -> AdaptedSite:
        """Centres the pairs of cameras where that names more people, if the gain over `site` is significant."""
        min_people = MIN_HEAD_PEOPLE if step == "head" else MIN_PEOPLE
        if sum(len(set(self._people[indices])) >= min_people for indices in self._indices.values()) < 2:
            return _skip_step(site, step, f"It needs two cameras with {min_people} people each.")
        with_head, all_pairs = step == "head", list(combinations(self._indices, 2))
        centred = self._compute_held_out_distances(with_head)
        tails = TailFitter(centred, unadapted.impostor_scales, self._indices, self._people, self._folds)

        def adapt_pairs(pairs: Collection[Cameras]) -> Comparisons:
            comparisons = unadapted.copy()
            for fold in range(self._fold_count):
                fitted = tails.fit_pairs(frozenset([fold]))
                for cameras in pairs:
                    for searching, enrolling in permutations(cameras):
                        rows = self._indices[searching][self._folds[self._indices[searching]] == fold].tolist()
                        columns = self._indices[enrolling].tolist()
                        comparisons.adapt_block(rows, columns, centred[np.ix_(rows, columns)], fitted[cameras])
            return comparisons

        all_adapted = adapt_pairs(all_pairs)
        pairs, old_outcomes, new_outcomes = [], list[Outcome](), list[Outcome]()
        replaced_outcomes, adapted_outcomes = list[Outcome](), list[Outcome]()  # of `pairs` alone
        for cameras in all_pairs:
            directions = [cameras, cameras[::-1]]
            plain, adapted = (self._list_outcomes(option, directions) for option in (unadapted, all_adapted))
            old_outcomes += (
                plain if site.comparisons is unadapted else self._list_outcomes(site.comparisons, directions)
            )
            is_better = sum(map(_is_named, adapted)) > sum(map(_is_named, plain))
            new_outcomes += adapted if is_better else plain
            if is_better:
                pairs.append(cameras)
                replaced_outcomes += plain
                adapted_outcomes += adapted
        before, after = _summarise(old_outcomes), _summarise(new_outcomes)
        change = f"from {format_rate(before.named)} to {format_rate(after.named)}"
        gains = [_is_named(new) - _is_named(old) for old, new in zip(old_outcomes, new_outcomes, strict=True)]
        if not _is_significant(gains, [outcome.person for outcome in old_outcomes]):
            return _skip_step(site, step, f"It is no better: between cameras, passes named go {change}.", before, after)
        # A threshold that is too loose also names more people, so the gain must not depend on the threshold.
        people, old_ranks = self._rank_genuine_pairs(site.comparisons, pairs)
        if not _is_significant(old_ranks - self._rank_genuine_pairs(all_adapted, pairs)[1], people):
            return _skip_step(site, step, "It separates people no better, and only loosens the rule.", before, after)
        old_rate, new_rate = (_summarise(group).strangers_named for group in (replaced_outcomes, adapted_outcomes))
        if not (old_rate and new_rate) or new_rate.share > max(DEFAULT_TARGET, old_rate.share):
            detail = f"It would name {format_rate(new_rate)} of strangers, which exceeds the target."
            return _skip_step(site, step, detail, before, after)
        fitted = tails.fit_pairs(frozenset())
        centring, min_similarities = self._fit_centring((), with_head), self._measure_min_similarities()
        adaptation = encode_adaptation(centring, [fitted[cameras] for cameras in pairs], min_similarities)
        detail = f"Between cameras, passes named go {change}. It applies to {len(pairs)} of {len(all_pairs)} pairs."
        result = AdaptationStep(step=step, is_used=True, detail=detail, before=before, after=after)
        calibration = site.calibration.model_copy(update={"adaptation": adaptation})
        return AdaptedSite(calibration, adapt_pairs(pairs), [*site.steps, result])

    def _list_outcomes(self, comparisons: Comparisons, pairs: Sequence[Cameras]) -> list[Outcome]:
        trial = SiteTrial(self._walks, self._refusals, comparisons)
        return [item for first, second in pairs for item in trial.list_outcomes([first], second, [DEFAULT_TARGET])]

    def _rank_genuine_pairs(self, comparisons: Comparisons, pairs: Collection[Cameras]) -> tuple[ArrayLike, Floats]:
        """For each two walks of one person across `pairs`: the person, and the log of their rank among impostors."""
        people, log_ranks = [], []
        for first, second in pairs:
            for rows, columns in permutations((self._indices[first], self._indices[second])):
                block, is_genuine = np.ix_(rows, columns), self._people[rows, None] == self._people[columns]
                scores = comparisons.distances[block] / comparisons.impostor_scales[block]
                log_ranks.append(np.log1p(np.sort(scores[~is_genuine]).searchsorted(scores[is_genuine])))
                people.append(self._people[rows[is_genuine.nonzero()[0]]])
        return np.concatenate(people), np.concatenate(log_ranks, dtype=np.float32)

    def _measure_same_cameras(self, comparisons: Comparisons) -> TrialFigures:
        """Searches within each camera, of the whole gallery or of one person, whichever names more strangers.

        A gallery of one has no cohort to show that impostors are nearer than the calibration predicts.
        """
        cameras, single_outcomes = list(group_by_camera(self._walks)), list[Outcome]()
        for person in sorted({walk.person for walk in self._walks})[:_MAX_SINGLE_GALLERIES]:
            walks = [walk._replace(is_enrolled=walk.is_enrolled and walk.person == person) for walk in self._walks]
            trial = SiteTrial(walks, [], comparisons)
            single_outcomes += [
                item for name in cameras for item in trial.list_outcomes([name], name, [DEFAULT_TARGET])
            ]
        outcomes = self._list_outcomes(comparisons, [(camera, camera) for camera in cameras])
        figures = map(_summarise, (outcomes, single_outcomes))
        return max(figures, key=lambda item: item.strangers_named.share if item.strangers_named else -1)

    def _tighten_calibration(self, site: AdaptedSite, omitted_fold: int | None) -> Calibration:
        """Refits `tail.reach` and `search_rate` to same-camera impostors, each only in the stricter direction."""
        calibration, indices = site.calibration, np.flatnonzero(self._folds != omitted_fold)
        walks, block = [self._walks[index] for index in indices.tolist()], np.ix_(indices, indices)
        distances, scales = site.comparisons.distances[block], site.comparisons.impostor_scales[block]
        cameras, people = np.unique_inverse([walk.camera for walk in walks]).inverse_indices, self._people[indices]
        impostor_distances = (distances / scales)[(cameras[:, None] == cameras) & (people[:, None] != people)]
        if not len(impostor_distances):
            return calibration
        cohort_distance = float(np.quantile(impostor_distances, COHORT_SHARE))
        if 0 < cohort_distance < calibration.tail.compute_quantile(COHORT_SHARE):
            calibration = calibration.model_copy(update={"tail": build_tail(cohort_distance, calibration.tail.scale)})
        trial = SiteTrial(walks, [], Comparisons(distances, scales, [calibration] * len(walks)))
        searches = [item for name in trial.cameras for item in trial.list_searches([name], name, strangers=True)]
        searches = [item for item in searches if item.search.people]
        search_rate = fit_search_rate(searches, calibration, [DEFAULT_TARGET]) if searches else 0
        # `trade_off` was measured with the earlier rule.
        return calibration.model_copy(
            update={"search_rate": max(search_rate, calibration.search_rate), "trade_off": ()}
        )

    def _fit_centring(self, omitted_folds: Collection[int], with_head: bool) -> Centring:
        is_fitted = ~np.isin(self._folds, list(omitted_folds))
        fitted = {camera: indices[is_fitted[indices]] for camera, indices in self._indices.items()}
        means = {}
        for camera, indices in fitted.items():
            walk_counts = np.bincount(self._people[indices], minlength=1)  # each person gets the same weight
            weights = 1 / (walk_counts[self._people[indices]] * np.count_nonzero(walk_counts))
            means[camera] = np.tensordot(weights.astype(np.float32), self._suppressed[indices], 1)
        if not with_head:
            return Centring(self._conditions, means)
        # Within-class covariance normalisation: shrink the directions in which one person's walks differ.
        residuals = np.concatenate([self._suppressed[indices] - means[camera] for camera, indices in fitted.items()])
        people = self._people[np.concatenate(list(fitted.values()))]
        for person in np.unique(people):
            residuals[people == person] -= residuals[people == person].mean(0)
        strips = residuals.transpose(1, 0, 2)
        variances, axes = np.linalg.eigh(strips.mT @ strips)
        gains = (1 + variances / (_WHITENING_SHRINKAGE * variances.mean(1, keepdims=True) + 1e-12)) ** -0.5
        return Centring(self._conditions, means, (axes * gains[:, None]) @ axes.mT)

    def _measure_min_similarities(self) -> dict[str, float]:
        """For each camera, the least similarity of one of its walks to a mean that omits the walk's fold."""
        minimums = dict.fromkeys(self._indices, math.inf)
        for fold in range(self._fold_count):
            centring = self._fit_centring([fold], with_head=False)
            for camera, indices in self._indices.items():
                held_out = self._suppressed[indices[self._folds[indices] == fold]]
                minimums[camera] = float(centring.measure_similarities(held_out, camera).min(initial=minimums[camera]))
        return minimums

    def _compute_held_out_distances(self, with_head: bool) -> Floats:
        """The centred distance between each two walks, from a fit that omits both their folds."""
        distances = np.zeros((len(self._walks),) * 2, np.float32)
        adapted = np.concatenate(list(self._indices.values()))
        fold_pairs = list(combinations_with_replacement(range(self._fold_count), 2))
        title = "Cross-validating the head" if with_head else "Cross-validating camera means"
        for folds in track(fold_pairs, title, console=console):
            centring = self._fit_centring(folds, with_head)
            indices = adapted[np.isin(self._folds[adapted], folds)]
            if not len(indices):
                continue
            cameras = [self._walks[index].camera for index in indices]
            centred = centring.centre(self._embeddings[indices], cameras, self._suppressed[indices])
            rows, columns = (self._folds[indices] == fold for fold in folds)
            block = compute_distance_matrix(centred[rows], centred[columns])
            distances[np.ix_(indices[rows], indices[columns])] = block
            distances[np.ix_(indices[columns], indices[rows])] = block.T
        return distances


def _skip_step(
    site: AdaptedSite,
    step: StepName,
    detail: str,
    before: TrialFigures | None = None,
    after: TrialFigures | None = None,
) -> AdaptedSite:
    result = AdaptationStep(step=step, is_used=False, detail=detail, before=before, after=after)
    return site._replace(steps=[*site.steps, result])


def _summarise(outcomes: Sequence[Outcome]) -> TrialFigures:
    return summarise_outcomes(outcomes, [DEFAULT_TARGET])


def _is_named(outcome: Outcome) -> bool:
    return outcome.as_enrolled == [outcome.person]


def _is_significant(gains: ArrayLike, people: ArrayLike) -> bool:
    """Whether the mean of `gains` is above zero, by a one-sided 95% test over `people`, who are one for each gain."""
    indices = np.unique_inverse(people).inverse_indices
    totals = np.bincount(indices)
    return (
        len(totals) > 1
        and compute_interval(np.bincount(indices, np.asarray(gains, np.float64)), totals, confidence=0.9)[0] > 0
    )

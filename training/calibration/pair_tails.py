"""Fits the impostor distribution of each pair of cameras, with a margin for the uncertainty of few people."""

import math
from collections.abc import Mapping
from functools import cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from gaitdef.gallery.embedding import Floats
from gaitdef.gallery.scoring.calibration import CameraPair, Tail
from gaitdef.gallery.scoring.score import COHORT_SHARE
from gaitdef.training.calibration.calibrate import fit_tail

Cameras = tuple[str, str]

_MAX_FITTED_DISTANCES = 20_000  # for each pair of cameras
_TAIL_SHARE = 0.07  # of impostor distances, to which the power law is fitted
_PAIR_RATE = 0.001  # about the false match rate of one pair of walks at the default target
_NORMAL_TAIL = fit_tail(np.exp(ndtri((np.arange(2000) + 0.5) / 2000)), COHORT_SHARE)  # of standard normal logs
_MARGIN_STANDARD_ERRORS = 1.28  # a one-sided 90% confidence bound
_MIN_SCALE_QUANTILE = 0.1  # of the fitted pairs' impostor scales, which gives `CameraPair.min_impostor_scale`


class TailFitter:
    """Fits each pair of cameras' impostor distribution, to the held-out `distances` between different people."""

    def __init__(
        self,
        distances: Floats,
        impostor_scales: Floats,
        indices_by_camera: Mapping[str, NDArray[np.intp]],
        people: NDArray[np.intp],
        folds: NDArray[np.intp],
    ) -> None:
        self._all_folds, random = set(folds.tolist()), np.random.default_rng(0)
        self._samples = {}  # by pair of cameras: log distances, impostor scales, and the two folds of each
        for first, second in combinations(indices_by_camera, 2):
            rows, columns = (grid.ravel() for grid in np.meshgrid(indices_by_camera[first], indices_by_camera[second]))
            sample = random.permutation(np.flatnonzero(people[rows] != people[columns]))[:_MAX_FITTED_DISTANCES]
            rows, columns = rows[sample], columns[sample]
            logs = np.log(np.maximum(distances[rows, columns], 1e-6), dtype=np.float64)
            self._samples[first, second] = logs, impostor_scales[rows, columns], folds[rows], folds[columns]
        self._estimate_pairs = cache(self._estimate_uncached)

    def fit_pairs(self, omitted_folds: frozenset[int]) -> dict[Cameras, CameraPair]:
        """Few people may include no look-alikes, so each tail is the stricter of the measured one and a normal one."""
        measured, normal = (self._bound_pairs(omitted_folds, is_normal) for is_normal in (False, True))
        return {
            cameras: min(measured[cameras], normal[cameras], key=lambda pair: pair.tail.compute_quantile(_PAIR_RATE))
            for cameras in measured
        }

    def _bound_pairs(self, omitted_folds: frozenset[int], is_normal: bool) -> dict[Cameras, CameraPair]:
        """Each tail's `scale` is an upper bound, from a jackknife over people, so fewer people give a stricter rule."""
        replicates = [
            self._estimate_pairs(omitted_folds | {fold}, is_normal) for fold in self._all_folds - omitted_folds
        ]
        pairs = {}
        for cameras, pair in self._estimate_pairs(omitted_folds, is_normal).items():
            scales = [replicate[cameras].tail.scale for replicate in replicates]
            scale = pair.tail.scale + _MARGIN_STANDARD_ERRORS * float(np.std(scales)) * math.sqrt(len(scales) - 1)
            pairs[cameras] = pair.model_copy(
                update={"tail": build_tail(pair.tail.compute_quantile(COHORT_SHARE), scale)}
            )
        return pairs

    def _estimate_uncached(self, omitted_folds: frozenset[int], is_normal: bool) -> dict[Cameras, CameraPair]:
        """Each pair has its own location and spread. All share one shape, which is normal or fitted to them all."""
        logs, scales = {}, {}
        for cameras, (all_logs, all_scales, first_folds, second_folds) in self._samples.items():
            is_fitted = ~(np.isin(first_folds, list(omitted_folds)) | np.isin(second_folds, list(omitted_folds)))
            logs[cameras], scales[cameras] = all_logs[is_fitted], all_scales[is_fitted]
        standardised = np.concatenate([(values - values.mean()) / (values.std() + 1e-12) for values in logs.values()])
        shape = _NORMAL_TAIL if is_normal else fit_tail(np.exp(standardised), _TAIL_SHARE)
        pairs = {}
        for cameras, values in logs.items():
            cohort_distance = math.exp(values.mean()) * shape.compute_quantile(COHORT_SHARE) ** values.std()
            min_scale, median_scale = np.quantile(scales[cameras], [_MIN_SCALE_QUANTILE, 0.5]).tolist()
            tail = build_tail(cohort_distance, shape.scale * values.std())
            pairs[cameras] = CameraPair(
                cameras=cameras, tail=tail, impostor_scale=median_scale, min_impostor_scale=min_scale
            )
        return pairs


def build_tail(cohort_distance: float, scale: float) -> Tail:
    """The tail of this `scale` that has `COHORT_SHARE` of impostors within `cohort_distance`."""
    return Tail(reach=cohort_distance / COHORT_SHARE**scale, scale=scale)

"""Score normalisation, and a score's false match probability and likelihood ratio."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from gaitdef.gallery.embedding import Floats, Reference, compute_distances
from gaitdef.gallery.scoring.calibration import Calibration

COHORT_SIZE = 5  # people in the cohort
# The share of impostors who come as near as the cohort of a 25-person gallery (ranks 2 to 6 of 24). Smaller galleries
# use the same share, because an impostor scale is off by a few percent at a new site, and their cohort is too small to
# correct it.
COHORT_SHARE = 0.14
_MIN_GALLERY_SIZE = 25
# The exponents of the impostor scale, with condition directions and with perturbed copies. Scales are stored, so a
# change to these needs a higher `model.silhouette.walk.PREPROCESSING`.
_RESIDUAL_POWER, _MAGNITUDE_POWER, _FRAMES_POWER = 0.91, -0.79, -0.19
_PERTURBED_POWER, _PERTURBED_FRAMES_POWER = 0.6, -0.15

# The verbal scale that forensic laboratories commonly use: each term applies up to this ratio.
_VERBAL_SCALE = ((10, "Weak"), (100, "Moderate"), (1000, "Moderately strong"), (math.inf, "Strong"))
_MIN_SUPPORT_RATIO = 2


# Score normalisation, and the false match probability of a score. docs/decisions.md explains both.
# Raw distances vary by site: with smooth masks or a slow camera, all walks lie closer together. So a distance is
# divided by the mean distance of the cohort, the next-nearest people in the search. The two walks' impostor scales
# predict the cohort's distance. That prediction replaces any member of the cohort who is missing or farther away.


def build_reference(embeddings: Floats, magnitudes: Floats, residuals: Floats | None, frame_count: int) -> Reference:
    """Build a walk's stored reference from row 0 of each array.

    The impostor scale is proportional to the expected distance of impostors who have the same camera. It is smaller
    when that camera explains more of the embedding (a low residual), when the masks are unlike the training data (a
    high magnitude), and for a long walk, since averaging removes the noise that keeps short walks apart.

    A model with no `residuals` gives the walk's perturbed copies in the other rows: see `model.silhouette.transforms`.
    """
    embedding, magnitude = embeddings[0].copy(), float(magnitudes[0])
    if residuals is None:
        sensitivity = max(float(compute_distances(embedding, embeddings[1:]).mean()), 1e-6)
        scale = math.pow(sensitivity / magnitude, _PERTURBED_POWER) * math.pow(frame_count, _PERTURBED_FRAMES_POWER)
    else:
        scale = math.pow(max(residuals[0], 1e-6), _RESIDUAL_POWER) * math.pow(magnitude, _MAGNITUDE_POWER)
        scale *= math.pow(frame_count, _FRAMES_POWER)
    return Reference(embedding, magnitude, scale)


def combine_scales(enrolled_scales: Floats, probe_scale: float | None) -> Floats:
    """Each enrolled walk's impostor scale for one probe: the geometric mean of both walks' scales.

    A fault brings two people closest when both walks have it.
    """
    return enrolled_scales if probe_scale is None else np.sqrt(enrolled_scales * np.float32(probe_scale))


@dataclass(frozen=True)
class Scorer:
    """Scores distances in a gallery of one size. The default is a gallery of one walk."""

    calibration: Calibration
    people: int = 1
    walks: int = 1

    def predict_cohort_distance(self, impostor_scale: float) -> float:
        """The cohort's expected distance from a walk with this `impostor_scale`.

        It falls once the gallery is larger than the calibration's, so the false match probability grows with size.
        """
        calibration = self.calibration
        calibrated_size = calibration.compute_effective_size(
            calibration.people, calibration.people * calibration.walks_each
        )
        size = calibration.compute_effective_size(self.people, self.walks)
        growth = max(size / max(calibrated_size, _MIN_GALLERY_SIZE), 1)
        return impostor_scale * calibration.tail.compute_quantile(COHORT_SHARE / growth)

    def compute_score(self, distance: float, impostor_scale: float, cohort_distances: Sequence[float] = ()) -> float:
        """`distance` divided by the cohort's mean distance. Lower is more similar, and impostors score about 1.

        `cohort_distances` are other people's, nearest first. Each is capped at the predicted cohort distance, which
        also replaces missing ones. So enrolling someone else never lowers a score.
        """
        predicted = self.predict_cohort_distance(impostor_scale)
        cohort = [*cohort_distances, *[predicted] * COHORT_SIZE][:COHORT_SIZE]
        cohort_mean = fmean([min(cohort_distance, predicted) for cohort_distance in cohort])
        return distance / cohort_mean if cohort_mean else 1.0

    def compute_cohort_ratio(self, distance: float, impostor_scale: float, cohort_distances: Sequence[float]) -> float:
        """`compute_score` with no cap. It ranks near misses, since a new scene moves the whole cohort away too."""
        padding = [self.predict_cohort_distance(impostor_scale)] * COHORT_SIZE
        cohort_mean = fmean([*cohort_distances, *padding][:COHORT_SIZE])
        return distance / cohort_mean if cohort_mean else 1.0

    def compute_probability(
        self, distance: float, impostor_scale: float, cohort_distances: Sequence[float] = ()
    ) -> float:
        """The false match probability: the probability that an impostor's search scores at least this low."""
        score = self.compute_score(distance, impostor_scale, cohort_distances)
        log_rate = math.log(score) / self.calibration.tail.scale if score else -math.inf
        return -math.expm1(-self.calibration.search_rate * math.exp(min(log_rate, 50)))

    def compute_threshold(self, probability: float, impostor_scale: float) -> float:
        """The match threshold: the distance whose false match probability is `probability` with an empty cohort."""
        rate = -math.log1p(-probability) / self.calibration.search_rate
        return self.predict_cohort_distance(impostor_scale) * math.pow(rate, self.calibration.tail.scale)


# The weight of evidence that two walks are one person's. docs/comparing.md explains it.


class Evidence(NamedTuple):
    distance: float
    false_match_probability: float | None = None
    log10_likelihood_ratio: float | None = None
    bounded: bool = False
    verbal: str = "The model is not calibrated for comparisons"


def compare_references(first: Reference, second: Reference, calibration: Calibration | None) -> Evidence:
    """The result is symmetric in `first` and `second`."""
    distance = float(compute_distances(first.embedding, second.embedding[None])[0])
    if calibration is None:
        return Evidence(distance)
    scales = first.impostor_scale, second.impostor_scale
    probability = Scorer(calibration).compute_probability(distance, min(scales))
    if (likelihood := calibration.likelihood) is None:
        return Evidence(distance, probability)
    ratio = likelihood.compute_log10_ratio(distance / math.sqrt(math.prod(scales)))
    is_bounded = ratio in (likelihood.lowest, likelihood.highest)
    return Evidence(distance, probability, ratio, is_bounded, _describe_support(ratio))


def _describe_support(log10_ratio: float) -> str:
    if (strength := 10 ** abs(log10_ratio)) < _MIN_SUPPORT_RATIO:
        return "No support either way"
    term = next(term for max_ratio, term in _VERBAL_SCALE if strength <= max_ratio)
    return f"{term} support for {'the same person' if log10_ratio > 0 else 'different people'}"

"""One model's impostor distance distribution. It is stored in the model file, and explained in docs/decisions.md."""

import json
import logging
import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

log = logging.getLogger("gaitdef")

_FORMAT_1_SHARE = 0.02  # the share of impostors who came within `distance.scores[0]` of a person's nearest walk
# The factor in format 1's `caution` that the impostor scale replaces. The remainder allows for a small sample.
_CLOTHING_FACTOR = 2.5

DEGRADED = 0.68  # below this quality a walk is flagged, and a failure to match is weak evidence
MIN_QUALITY = 0.55


class Tail(BaseModel):
    """A power law for the share of impostor walks within a given distance, fitted to the lower tail."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    reach: PositiveFloat  # the distance at which the law gives a rate of 1
    scale: PositiveFloat  # the fall in log distance that divides the rate by e

    def compute_quantile(self, rate: float) -> float:
        """The distance within which the share `rate` of impostor walks lie."""
        return self.reach * math.pow(rate, self.scale)


class Likelihood(BaseModel):
    """Maps the distance between two walks, in impostor scales, to a likelihood ratio. It is linear in the logs."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    even: PositiveFloat  # the distance at which one person and two are equally likely
    slope: PositiveFloat
    # The log10 ratios beyond which the calibration has too few people to say more.
    lowest: float = Field(le=0)
    highest: float = Field(ge=0)

    def compute_log10_ratio(self, distance: float) -> float:
        """The log10 ratio of the likelihood of one person to the likelihood of two."""
        unbounded = self.slope * math.log10(self.even / distance) if distance else math.inf
        return min(max(unbounded, self.lowest), self.highest)


class CameraPair(BaseModel):
    """The impostor distribution of centred walks from two cameras. See `adaptation`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    cameras: tuple[str, str]
    tail: Tail  # of centred distances
    impostor_scale: PositiveFloat  # of a typical pair of walks
    min_impostor_scale: PositiveFloat  # the lower end of the range that the fit covers


class StoredAdaptation(BaseModel):
    """The arrays of `adaptation.Centring`, as float16, and the pairs of cameras to which they apply."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    means: dict[str, bytes] = Field(repr=False)
    min_similarities: dict[str, float]  # by camera: see `Adaptation.verify_sources`
    whitening: bytes | None = Field(repr=False)
    pairs: tuple[CameraPair, ...]


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    format: Literal[2] = 2
    model: str  # the fingerprint that it was fitted for
    people: PositiveInt
    walks_each: PositiveFloat
    resolution: PositiveFloat  # the smallest false match probability that this many people can measure
    tail: Tail  # of distances in impostor scales
    # A person's false match rate grows as their number of walks raised to this power.
    walk_power: float = Field(gt=0, le=1)
    search_rate: PositiveFloat  # a search's false match rate at a score of 1
    yardstick: PositiveFloat  # the impostor scale of a typical walk
    magnitude: PositiveFloat  # of a typical walk
    own: PositiveFloat  # the typical genuine distance (same person, same view), in impostor scales
    likelihood: Likelihood | None = None  # a calibration that was converted from format 1 has none
    trade_off: tuple[dict[str, float], ...] = ()  # the results of each target on the calibration's own people
    adaptation: StoredAdaptation | None = Field(None, exclude_if=lambda value: value is None)

    def compute_effective_size(self, people: int, walks: float) -> float:
        """The number of people with one walk each who would give the same false match rate as this gallery."""
        return people * math.pow(walks / people, self.walk_power)

    def is_in_range(self, probability: float, people: int, walks: int) -> bool:
        """Whether this false match probability and gallery size lie within the calibrated range."""
        is_size_in_range = people <= self.people and walks <= people * math.ceil(self.walks_each)
        return probability >= self.resolution and is_size_in_range


def read_calibration(stored: Mapping[str, Any], fingerprint: str) -> Calibration | None:
    """Parse a stored calibration. Log why and return None if it is missing, unreadable or fitted for other weights."""
    try:
        calibration = Calibration.model_validate_json(json.dumps(stored))  # JSON mode decodes the base64 arrays
    except ValidationError:
        cause = "a calibration that this release cannot read" if stored else "no calibration"
    else:
        if calibration.model == fingerprint:
            return calibration
        cause = "the calibration of other weights"
    log.warning("The model has %s, so no one will be named. Run `gaitdef calibrate`.", cause)
    return None


def convert_calibration(
    old: Mapping[str, Any], fingerprint: str, impostor_scale: float, magnitude: float
) -> dict[str, Any]:
    """Convert a calibration to format 2, given a typical walk's scale and magnitude. Empty if `old` is invalid."""
    try:
        scale, share = old["distance"]["scale"], _FORMAT_1_SHARE / old["walks_each"] ** old["walk_power"]
        return {
            **{name: old[name] for name in ("people", "walks_each", "resolution", "walk_power")},
            "model": fingerprint,
            "tail": {"reach": old["distance"]["scores"][0] / share**scale / impostor_scale, "scale": scale},
            "search_rate": old["caution"] / _CLOTHING_FACTOR,
            "yardstick": impostor_scale,
            "magnitude": magnitude,
            "own": old["own"] / impostor_scale,
        }
    except LookupError, TypeError, ArithmeticError:
        return {}


# A walk's quality score, which estimates how much of its embedding is specific to the person.
# Masks unlike the training data produce a large network response that is the same for everyone. This raises the
# embedding's magnitude, so scaling the embedding to a fixed length shrinks the differences between people in
# proportion.


def compute_quality(magnitude: float, calibration: Calibration) -> float:
    """A score from 0 to 1, where 1 is at least as good as the calibration's typical walk."""
    return min(calibration.magnitude / magnitude, 1.0)


def is_degraded(magnitude: float, calibration: Calibration) -> bool:
    return compute_quality(magnitude, calibration) < DEGRADED

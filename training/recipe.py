"""Recipes: everything that decides a training run, as a small TOML file."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from gaitdef.model.config import Config
from gaitdef.model.features.registration import SCHEDULES, Schedule
from gaitdef.model.network.layers import MIN_FRAMES
from gaitdef.model.network.presets import PRESETS, Branch, NetworkConfig, StreamName
from gaitdef.training.data.corpus import DataError

RECIPES = Path(__file__).with_name("recipes")
Share = Annotated[float, Field(ge=0, le=1)]


class Batch(Config):
    people: int = Field(8, ge=2)
    walks: int = Field(8, ge=2)
    frames: int = Field(30, ge=MIN_FRAMES)
    favour: dict[str, PositiveFloat] = Field({})  # sampling weight for walks, by the prefix of their condition
    views: dict[str, PositiveFloat] = Field({})  # sampling weight for walks, by view
    synthetic: NonNegativeInt = 0  # how many of `people` are synthetic
    simulated: Share = 0.5  # the share of a real person's walks that come from `cameras.copies`, if there are any
    shared: Share = 0  # the share of a batch's walks for which all of its people have the same camera


class Variants(Config):
    """Synthetic identities: copies of each person with a fixed change of body proportions and pace."""

    count: PositiveInt = 1  # identities per person, including the unchanged one
    heights: NonNegativeFloat = 0.0  # standard deviation of the heights of neck, waist and knee, in pixels
    widths: NonNegativeFloat = 0.0  # standard deviation of the logarithm of each body part's width
    pace: NonNegativeFloat = 0.0  # standard deviation of the logarithm of the cadence


class Cameras(Config):
    """Simulated cameras, and the share of them that have each property."""

    copies: NonNegativeInt = 0  # how many simulated clips to make for each real walk
    raised: Share = 0.33  # the camera looks down by up to 40 degrees
    smooth: Share = 0.5  # the masks come from a learned segmenter; the rest, from background subtraction
    slow: Share = 0.12  # the camera takes 5 to 15 frames a second, and the rest are interpolated


class Synthetic(Config):
    """Synthetic people. They come in groups, and each group has its own simulated cameras."""

    groups: NonNegativeInt = 0
    people: int = Field(32, ge=2)  # in each group
    cameras: int = Field(24, ge=2)  # for each group; each films every person once


class Augment(Config):
    """The share of walks that get each change."""

    mirror: Share = 0
    warp: Share = 0  # shear, tilt, shift and width jitter
    torso: Share = 0  # the torso's width changes by -10% to +45%
    coat: Share = 0
    bag: Share = 0
    thickness: Share = 0
    erase: Share = 0
    cut: Share = 0  # the head or feet are cut off, and the rest is aligned again
    skip: Share = 0  # only every second frame is used
    short: Share = 0  # a short stretch of frames is looped
    turn: Share = 0  # the later frames come from another of the person's walks, usually seen from another side


class Loss(Config):
    margin: NonNegativeFloat = 0.2
    squared: bool = False
    average: Literal["all", "non-zero"] = "non-zero"
    classifier: NonNegativeFloat = 1.0  # weight of the cross-entropy
    smoothing: Share = 0.0
    verification: NonNegativeFloat = 0.0  # weight of the loss that asks for one threshold across the batch


class Optimiser(Config):
    kind: Literal["adam", "muon"]
    rate: PositiveFloat
    weight_decay: NonNegativeFloat = 0.0
    warm_up: NonNegativeInt = 0  # iterations
    constant: Share = 1.0  # the share of the run before the rate falls, linearly, to zero


class Nuisance(Config):
    """The directions, across all strips, in which one person's walks differ most: view, dress and bad masks."""

    directions: PositiveInt = 128
    shrinkage: PositiveFloat = 30.0  # a direction with this many times the mean variance keeps about half of it
    damaged: NonNegativeFloat = 0.25  # the weight of degraded walks, where clean walks have weight 1


class Conditions(Config):
    """The directions in which simulated cameras and mask faults move an embedding. They give its impostor scale."""

    directions: PositiveInt = 128
    shrinkage: PositiveFloat = 30.0  # as for `Nuisance`
    damaged: NonNegativeFloat = 2.0
    cameras: int = Field(160, ge=5)  # how many cameras to simulate


class Shrink(Config):
    """What to cut from one stream of the trained network."""

    widths: tuple[PositiveInt, ...] = ()  # the channels to keep after the stem and after each block; all by default
    last_without: tuple[Branch, ...] = ()  # the branches to drop from the last block


class Recipe(Config):
    preset: str
    network: NetworkConfig
    registration: Schedule
    iterations: NonNegativeInt  # 0 runs only the post-processing and calibration, on a trained model
    minutes: PositiveFloat | None = None  # if given, the run stops after this long, and `iterations` is ignored
    seed: NonNegativeInt = 0
    precision: Literal["bfloat16", "float32"] = "bfloat16"  # a CPU uses bfloat16 only for the profile preset
    face_left: bool = False  # mirror walks so that all face left, in training and in the service
    join: PositiveFloat | None = None  # train a new network, and join it with this weight to the model of --from
    whiten: NonNegativeFloat = 0.0  # shrinkage for within-person whitening of each strip; 0 turns whitening off
    nuisance: Nuisance | None = None
    conditions: Conditions | None = None
    shrink: dict[StreamName, Shrink] = Field({})
    batch: Batch = Batch()
    variants: Variants = Variants()
    cameras: Cameras = Cameras()
    synthetic: Synthetic = Synthetic()
    augment: Augment = Augment()
    loss: Loss = Loss()
    optimiser: Optimiser

    @property
    def is_synthetic_only(self) -> bool:
        return self.batch.synthetic == self.batch.people

    @model_validator(mode="after")
    def check_synthetic_people(self) -> Self:
        if self.batch.synthetic > min(self.batch.people, self.synthetic.people * bool(self.synthetic.groups)):
            raise ValueError("batch.synthetic needs synthetic.groups, and is at most batch.people and synthetic.people")
        return self


def merge_settings(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: merge_settings(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


def load_recipe(name: str, settings: Sequence[str] = ()) -> Recipe:
    """A shipped recipe or a TOML file, with `settings` such as "loss.margin=0.3" laid over it."""
    shipped = {path.stem: path for path in RECIPES.glob("*.toml")}
    try:
        values = tomllib.loads(shipped.get(name, Path(name)).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise DataError(f"The recipe {name} is none of {sorted(shipped)}, nor a TOML file: {error}") from error
    for setting in settings:
        try:
            values = merge_settings(values, tomllib.loads(setting))
        except ValueError as error:
            raise DataError(f"{setting} is not TOML. Write it as loss.margin=0.3, with quotes round text.") from error
    preset, schedule = str(values.get("preset")), str(values.pop("schedule", "short"))
    if preset not in PRESETS or schedule not in SCHEDULES:
        raise DataError(f"A recipe's preset is one of {sorted(PRESETS)}, and its schedule one of {sorted(SCHEDULES)}.")
    named = {"network": PRESETS[preset].model_dump(), "registration": SCHEDULES[schedule].model_dump()}
    try:
        return Recipe.model_validate(merge_settings(named, values))
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise DataError(f"The recipe {name} is not valid. {faults}") from error

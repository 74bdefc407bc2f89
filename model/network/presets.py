"""The network's configuration, and its named presets."""

import math
from typing import Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from gaitdef.model.config import Config
from gaitdef.model.mask_format import HEIGHT

ROWS = 32  # of the last feature maps

Kernel = tuple[PositiveInt, PositiveInt, PositiveInt]  # frames, rows, columns
StreamName = Literal["silhouette", "deformation", "profile"]
Branch = Literal["whole", "difference", "context", "context_time", "small", "medium", "large"]
Branches = dict[Branch, tuple[Kernel, ...]]  # a branch's second kernel is a residual path, added before activation

ACFEM: Branches = {
    "whole": ((3, 3, 3),),
    "difference": ((3, 3, 3), (1, 3, 3)),
    "context": ((3, 3, 3),),
    "context_time": ((3, 1, 1),),
}
MSFEM: Branches = {
    "small": ((3, 3, 3),),
    "medium": ((3, 5, 5), (3, 3, 3)),
    "large": ((3, 7, 7), (3, 3, 3)),
}


class StreamConfig(Config):
    enabled: bool = True
    fused_stem: bool = True  # one 5x5x5 convolution in place of the paper's two
    stem_stride: PositiveInt = 1
    widths: tuple[PositiveInt, ...] = Field(min_length=2)  # channels after the stem, and after each block
    pools: tuple[tuple[Literal[1, 2], Literal[1, 2]], ...]  # the max pool before each block, in rows and columns
    branches: Branches
    without: tuple[Branch, ...] = ()  # branches switched off
    last_without: tuple[Branch, ...] = ()  # branches switched off in the last block only

    @model_validator(mode="after")
    def check(self) -> Self:
        if len(self.pools) != len(self.widths) - 1:
            raise ValueError("give one pool for each block: one fewer than there are widths")
        if self.stem_stride * math.prod(rows for rows, _ in self.pools) != HEIGHT // ROWS:
            raise ValueError("the stem's stride and the pools must halve the height exactly once")
        if any(size % 2 == 0 for kernels in self.branches.values() for kernel in kernels for size in kernel):
            raise ValueError("kernel sizes must be odd")
        if not set(self.branches) - {*self.without, *self.last_without}:
            raise ValueError("every branch is switched off; set enabled = false to switch off the stream")
        return self


class NetworkConfig(Config):
    silhouette: StreamConfig | None = None
    deformation: StreamConfig | None = None
    profile: StreamConfig | None = None
    norm: bool = True  # batch norm after each convolution
    neck: bool = True  # and on the embedding
    time_pool: Literal["max", "mean"] = "max"  # "mean" averages sixth powers, and does not grow with walk length
    heads: PositiveInt = 1  # strips for each row, each reading its own share of the channels
    concatenate: bool = False  # instead, every strip reads all the channels of all the streams
    dim: PositiveInt = 128
    unit: bool = False  # scale each strip of the embedding to the length of its emphasis
    emphasis: tuple[PositiveFloat, ...] = Field((1.0,), min_length=1)  # strip weights, in equal bands from head to feet
    # How many nuisance directions to suppress in the flattened embedding. Training's last step finds them.
    nuisances: NonNegativeInt = 0
    # How many condition directions `GaitDef.measure_residual` has. Without any, enrolment embeds perturbed copies.
    conditions: NonNegativeInt = 0
    cadence: NonNegativeFloat = 0  # the weight of an extra strip that encodes the stride period; 0 leaves it out

    @property
    def streams(self) -> dict[StreamName, StreamConfig]:
        """The streams that are enabled."""
        return {name: stream for name in get_args(StreamName) if (stream := getattr(self, name)) and stream.enabled}

    @model_validator(mode="after")
    def check(self) -> Self:
        if not self.streams:
            raise ValueError("all streams are switched off; enable one")
        return self


LEGS_FIRST = (2, 2, 1, 1, 1, 1, 1, 2, 2, 2, 3, 4)  # coats and bags change the torso most and the legs least

PRESETS = {
    "paper": NetworkConfig(
        silhouette=StreamConfig(
            fused_stem=False, widths=(32, 64, 128, 128), pools=((1, 1), (2, 2), (1, 1)), branches=ACFEM
        ),
        deformation=StreamConfig(
            fused_stem=False, widths=(32, 64, 128, 128), pools=((1, 1), (2, 2), (1, 1)), branches=MSFEM
        ),
        norm=False,
        neck=False,
    ),
    "compact": NetworkConfig(
        silhouette=StreamConfig(widths=(64, 64, 128, 128), pools=((2, 2), (1, 1), (1, 1)), branches=ACFEM),
        deformation=StreamConfig(
            stem_stride=2, widths=(16, 32, 32, 32), pools=((1, 1), (1, 2), (1, 1)), branches=MSFEM
        ),
    ),
    "swift": NetworkConfig(
        silhouette=StreamConfig(
            stem_stride=2,
            widths=(64, 64, 128, 128),
            pools=((1, 1), (1, 2), (1, 1)),
            branches={"whole": ((3, 3, 3),), "difference": ((1, 3, 3),), "context_time": ((3, 1, 1),)},
        ),
        deformation=StreamConfig(
            stem_stride=2,
            widths=(32, 32),
            pools=((1, 2),),
            branches={"small": ((3, 3, 3),), "medium": ((1, 5, 5),), "large": ((1, 7, 7),)},
        ),
        time_pool="mean",
        heads=2,
        dim=64,
        unit=True,
        emphasis=LEGS_FIRST,
    ),
    "profile": NetworkConfig(
        profile=StreamConfig(
            stem_stride=2, widths=(64, 64, 128, 128), pools=((1, 1),) * 3, branches={"whole": ((3, 3, 1),)}
        ),
        time_pool="mean",
        dim=64,
        unit=True,
        emphasis=LEGS_FIRST,
        cadence=1.8,
    ),
}

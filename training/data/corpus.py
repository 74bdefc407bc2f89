"""A prepared data set: labelled, aligned walks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.training.errors import DataError

__all__ = ["Corpus", "DataError", "Label", "PackedWalks", "TrainingData"]


class Label(NamedTuple):
    person: str
    condition: str  # CASIA-B's nm-01, CCPG's U0_D0, or the name of the user's walk
    view: str  # empty where the layout has none


class PackedWalks(Sequence[NDArray[np.uint8]]):
    """Walks that are stored with one bit for each pixel, and unpacked when they are read."""

    def __init__(self, walks: Iterable[NDArray[Any]]) -> None:
        self.bits = [np.packbits(masks.reshape(len(masks), -1), axis=1) for masks in walks]

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return np.unpackbits(self.bits[index]).reshape(-1, HEIGHT, WIDTH)


@dataclass(frozen=True)
class Corpus:
    labels: list[Label]
    walks: Sequence[NDArray[np.uint8]]  # each (T, 64, 44) of 0 and 1, at the model's rate
    skipped: list[str] = field(default_factory=list)  # what could not be read, and why

    @property
    def people(self) -> list[str]:
        return sorted({label.person for label in self.labels})

    def where(self, predicate: Callable[[Label], bool]) -> Corpus:
        return self.select_walks([index for index, label in enumerate(self.labels) if predicate(label)])

    def select_walks(self, indices: Sequence[int]) -> Corpus:
        labels = [self.labels[index] for index in indices]
        return Corpus(labels, [self.walks[index] for index in indices], self.skipped)


class TrainingData(NamedTuple):
    real: Corpus
    copies: Corpus  # of the real walks, from simulated cameras
    synthetic: Corpus

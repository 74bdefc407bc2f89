"""Labelled embeddings, and the galleries that can be drawn from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gaitdef.gallery.embedding import Embedding, compute_distance_matrix
from gaitdef.gallery.scoring.score import combine_scales
from gaitdef.gallery.scoring.searches import LabelledSearch, run_searches
from gaitdef.training.data.corpus import Label


class Sample(NamedTuple):
    """A labelled walk, embedded."""

    label: Label
    embedding: Embedding
    magnitude: float
    impostor_scale: float | None = None  # None for a probe of a model that needs perturbed copies


@dataclass(frozen=True)
class Trial(LabelledSearch):
    probe: Sample


class Trials:
    """Computes all probe-to-walk distances once, so that many galleries can be drawn from the same walks."""

    def __init__(self, probes: Sequence[Sample], walks: Sequence[Sample]) -> None:
        self.probes, self.walks = probes, walks
        embeddings = (np.array([sample.embedding for sample in samples]) for samples in (probes, walks))
        self.distances = compute_distance_matrix(*embeddings)
        enrolled_scales = np.array([walk.impostor_scale for walk in walks], np.float32)
        self.impostor_scales = np.array([combine_scales(enrolled_scales, probe.impostor_scale) for probe in probes])

    def run_searches(
        self, *, strangers: bool, gallery: Sequence[int] | None = None, probes: Sequence[int] | None = None
    ) -> list[Trial]:
        """Search for each probe in the gallery.

        With `strangers`, each probe's own person is left out of the gallery, which makes it an impostor search.
        `gallery` and `probes` select subsets by index; the default is all of them.
        """
        rows = range(len(self.probes)) if probes is None else probes
        columns = range(len(self.walks)) if gallery is None else gallery
        if not len(rows):
            return []
        samples, block = [self.probes[row] for row in rows], np.ix_(rows, columns)
        searches = run_searches(
            self.distances[block],
            self.impostor_scales[block],
            [(sample.label.person, sample.magnitude) for sample in samples],
            [self.walks[column].label.person for column in columns],
            strangers=strangers,
        )
        return [Trial(**vars(search), probe=sample) for search, sample in zip(searches, samples, strict=True)]

"""Fit a model's condition directions, on walks from simulated cameras and on walks with mask faults."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gaitdef.model.embedder import Embedder
from gaitdef.training.data.corpus import Corpus, Label
from gaitdef.training.evaluation.evaluate import embed_corpus
from gaitdef.training.postprocess import whiten
from gaitdef.training.postprocess.whiten import find_conditions
from gaitdef.training.recipe import Conditions, Synthetic
from gaitdef.training.simulation.corpora import Simulator

_SYNTHETIC_GROUP = Synthetic(people=12, cameras=8)
_REAL_GROUP_SIZE, _REAL_GROUP_CAMERAS = 18, 16  # small groups give more cameras for the same number of walks
_REAL_CAMERA_SHARE = 0.4
_DAMAGED_WALKS_PER_CAMERA = 2


def simulate_conditions(corpus: Corpus, simulator: Simulator, camera_count: int) -> Corpus:
    """Film people of `corpus`, if it has any, and synthetic people. Each label's view names its simulated camera."""
    real_camera_count = round(_REAL_CAMERA_SHARE * camera_count) if corpus.labels else 0
    random, labels, walks = np.random.default_rng(simulator.seed), list[Label](), []
    for first in range(0, real_camera_count, _REAL_GROUP_CAMERAS):
        people = set(random.permutation(corpus.people)[:_REAL_GROUP_SIZE].tolist())
        group = corpus.select_walks([index for index, label in enumerate(corpus.labels) if label.person in people])
        count = min(_REAL_GROUP_CAMERAS, real_camera_count - first)
        copies = replace(simulator, seed=(*simulator.seed, first)).film_real(group, np.ones(len(group.labels)), count)
        labels += [label._replace(view=str(first + row // len(people))) for row, label in enumerate(copies.labels)]
        walks += list(copies.walks)
    group_count = math.ceil((camera_count - real_camera_count) / _SYNTHETIC_GROUP.cameras)
    synthetic = simulator.film_synthetic(_SYNTHETIC_GROUP.model_copy(update={"groups": group_count}))
    return Corpus(labels + synthetic.labels, [*walks, *synthetic.walks])


def fit_conditions(embedder: Embedder, corpus: Corpus, simulator: Simulator, config: Conditions) -> Tensor:
    """Returns the rows for `GaitDef.conditions`. `embedder` must have equal emphasis on all strips, and no cadence."""
    simulated = simulate_conditions(corpus, simulator, config.cameras)
    embeddings = torch.from_numpy(embed_corpus(embedder, simulated, "Embedding simulated cameras"))
    people, _, cameras = (np.unique_inverse(names).inverse_indices for names in zip(*simulated.labels, strict=True))

    source = corpus if corpus.labels else simulated
    damaged_count = _DAMAGED_WALKS_PER_CAMERA * config.cameras if config.damaged else 0
    sample = source.select_walks(
        np.random.default_rng(simulator.seed).permutation(len(source.labels))[:damaged_count].tolist()
    )
    clean, shifts = embed_corpus(embedder, sample), []
    for offset, kind in enumerate(whiten.DEGRADATION_KINDS):
        indices, degraded = whiten.embed_degraded_walks(
            embedder, sample, list(range(offset, len(clean), len(whiten.DEGRADATION_KINDS))), kind
        )
        shifts.append(torch.from_numpy(degraded - clean[indices]))
    return find_conditions(embeddings, torch.from_numpy(people), torch.from_numpy(cameras), torch.cat(shifts), config)

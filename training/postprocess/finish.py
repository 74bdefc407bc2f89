"""Post-processing that turns trained weights into the weights that are served."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gaitdef.model.embedder import Embedder
from gaitdef.model.network.layers import GaitDef
from gaitdef.training.data.corpus import Corpus, TrainingData
from gaitdef.training.evaluation.evaluate import embed_corpus
from gaitdef.training.postprocess import whiten
from gaitdef.training.postprocess.conditions import fit_conditions
from gaitdef.training.postprocess.join import join_networks
from gaitdef.training.postprocess.shrink import shrink_network
from gaitdef.training.postprocess.whiten import find_nuisances, whiten_head
from gaitdef.training.recipe import Recipe
from gaitdef.training.simulation.corpora import Simulator

CLEAN_WALK_COUNT = 5000
DEGRADED_WALK_COUNT = 100  # for each kind of degradation


def sample_walks(data: TrainingData, random: np.random.Generator) -> Corpus:
    """Up to `CLEAN_WALK_COUNT` walks, shared equally among the kinds of data. Synthetic groups stay whole."""
    quota = CLEAN_WALK_COUNT // sum(bool(corpus.labels) for corpus in data)
    samples = [
        corpus.select_walks(sorted(random.permutation(len(corpus.labels))[:quota]))
        for corpus in (data.real, data.copies)
    ]
    samples.append(data.synthetic.select_walks(range(min(quota, len(data.synthetic.labels)))))
    labels = [label for sample in samples for label in sample.labels]
    return Corpus(labels, [walk for sample in samples for walk in sample.walks])


def postprocess_network(
    net: GaitDef,
    base: GaitDef | None,
    data: TrainingData,
    recipe: Recipe,
    simulator: Simulator,
    build_embedder: Callable[[GaitDef], Embedder],
) -> GaitDef:
    """Whiten `net`, join it to `base`, fit its nuisances, shrink it and fit its conditions, as `recipe` asks."""
    random = np.random.default_rng(recipe.seed)
    sample = sample_walks(data, random)
    people = torch.from_numpy(np.searchsorted(sample.people, [label.person for label in sample.labels]))

    def compute_neck_outputs(network: GaitDef) -> Tensor:
        return torch.from_numpy(
            embed_corpus(build_embedder(network.copy(unit=False, emphasis=(1.0,), cadence=0)), sample)
        )

    is_whitened = recipe.whiten and net.neck is not None
    is_changed = recipe.iterations or recipe.minutes or is_whitened
    conditions = None if is_changed or recipe.nuisance else net.conditions
    net = net.copy(None if is_changed else net.nuisances)
    if is_whitened or recipe.nuisance or base:
        neck_outputs = compute_neck_outputs(net)
    if is_whitened:
        neck_outputs = whiten_head(net, neck_outputs, people, recipe.whiten)
    if base and recipe.join:
        net, neck_outputs = join_networks(base, net, (compute_neck_outputs(base), neck_outputs), recipe.join)
    if recipe.nuisance:
        embedder = build_embedder(net.copy(emphasis=(1.0,), cadence=0))
        clean, degraded, degraded_people = net.scale_strips(neck_outputs), list[Tensor](), list[Tensor]()
        for kind in whiten.DEGRADATION_KINDS:
            indices = random.permutation(len(people))[: DEGRADED_WALK_COUNT if recipe.nuisance.damaged else 0].tolist()
            walks, embeddings = whiten.embed_degraded_walks(embedder, sample, indices, kind)
            degraded.append(torch.from_numpy(embeddings))
            degraded_people.append(people[walks])
        net = net.copy(find_nuisances(clean, people, torch.cat(degraded), torch.cat(degraded_people), recipe.nuisance))
    if recipe.shrink:
        net = shrink_network(net, recipe.shrink, sample, build_embedder, random)
    if recipe.conditions:
        embedder = build_embedder(net.copy(net.nuisances, emphasis=(1.0,), cadence=0))
        conditions = fit_conditions(embedder, data.real, simulator, recipe.conditions)
    net = net.copy(net.nuisances, conditions)
    for weights in net.state_dict().values():
        if weights.ndim > 1:  # round to float16, which halves the file; a GPU serves float16 anyway
            weights.copy_(weights.half())
    return net

"""The last steps of training: shrink the directions in which one person's walks differ.

The network learns strip by strip from short, augmented clips, and serves whole walks. These steps use whole walks
(within-class covariance normalisation), and need no gradients.
"""

import torch
from torch import Tensor

from gaitdef.gallery.embedding import Floats
from gaitdef.model.embedder import Embedder
from gaitdef.model.errors import WalkError
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.training.data.corpus import Corpus
from gaitdef.training.data.degradations import Masks, degrade_masks, enlarge_and_pad, truncate_masks
from gaitdef.training.evaluation.evaluate import embed_corpus
from gaitdef.training.recipe import Conditions, Nuisance

DEGRADATION_KINDS = (
    *("thickened 3%", "thickened 6%", "thinned 3%", "thinned 6%", "head cut off", "lower quarter hidden"),
    *("shadow", "12.5 fps", "25 frames", "upside down", "12.5 fps by repeats", "8 fps by repeats"),
    *("thickened 6% + thinned 6%", "thinned 3% + head cut off", "thinned 6% + lower quarter hidden"),
    "head cut off + shadow",
)
_DEGRADED_FRAME_COUNT = 60


def read_head(net: GaitDef) -> tuple[Tensor, Tensor]:
    """The (strips, channels, dim) matrices and (strips, dim) shifts that give the neck's outputs."""
    neck = net.neck
    assert neck is not None and neck.running_mean is not None and neck.running_var is not None
    scale = neck.weight * (neck.running_var + neck.eps).rsqrt()
    return net.parts * scale.view(net.shape)[:, None], (neck.bias - scale * neck.running_mean).view(net.shape)


@torch.no_grad()
def write_head(net: GaitDef, parts: Tensor, shift: Tensor, size: Tensor) -> None:
    """Set the head to the affine maps `parts` and `shift`: the inverse of `read_head`.

    The matrices are rescaled to the norm `size`, and the neck's batch norm compensates for it. That keeps the
    weights at the scale that fine-tuning's learning rate expects.
    """
    neck = net.neck
    assert neck is not None and neck.running_mean is not None and neck.running_var is not None
    gain = parts.norm() / size
    net.parts.copy_(parts / gain)
    neck.running_mean.copy_(-shift.flatten() / gain)
    neck.running_var.fill_((1 / gain**2).clamp_min(neck.eps))
    neck.weight.copy_(gain * (neck.running_var + neck.eps).sqrt())
    neck.bias.zero_()


def compute_centres(embeddings: Tensor, people: Tensor) -> Tensor:
    counts = people.bincount()
    sums = embeddings.new_zeros(len(counts), *embeddings.shape[1:]).index_add_(0, people, embeddings)
    return sums / counts[:, None, None]


@torch.no_grad()
def whiten_head(net: GaitDef, embeddings: Tensor, people: Tensor, shrinkage: float) -> Tensor:
    """Centre and whiten each strip, folded into the head.

    `embeddings` (N, strips, dim) are the neck's outputs, and `people` (N,) are labels counted from 0. Returns the
    neck's outputs after whitening.
    """
    within = (embeddings - compute_centres(embeddings, people)[people]).transpose(0, 1)
    variances, axes = torch.linalg.eigh(within.mT @ within / len(embeddings))
    floor = shrinkage * variances.mean(1, keepdim=True) + 1e-8
    matrix = (axes * (variances + floor).rsqrt()[:, None]) @ axes.mT  # (strips, dim, dim)

    parts, shift = read_head(net)
    write_head(net, parts @ matrix, ((shift - embeddings.mean(0))[:, None] @ matrix)[:, 0], net.parts.norm())
    return torch.einsum("nsd,sde->nse", embeddings - embeddings.mean(0), matrix)


def find_nuisances(
    clean: Tensor, people: Tensor, degraded_embeddings: Tensor, degraded_people: Tensor, config: Nuisance
) -> Tensor:
    """Find the directions in which one person's embeddings vary most, as rows for `GaitDef.nuisances`.

    `people` labels the embeddings in `clean`, and `degraded_people` labels `degraded_embeddings`.

    A view, a coat or a bad mask moves many strips together, which whitening each alone cannot undo.
    These directions are shrunk, and none is removed outright.
    """
    centres = compute_centres(clean, people)
    within_person, damage = (
        (clean - centres[people]).flatten(1),
        (degraded_embeddings - centres[degraded_people]).flatten(1),
    )
    return _find_directions(within_person, damage, within_person.square().mean(), config)


def find_conditions(embeddings: Tensor, people: Tensor, cameras: Tensor, damage: Tensor, config: Conditions) -> Tensor:
    """Find the directions in which cameras and mask faults move all embeddings, as rows for `GaitDef.conditions`.

    `people` and `cameras` label the simulated walks' `embeddings`, counting from 0. `damage` is how far each degraded
    walk lies from its clean original. The mean shift of each camera is counted twice, since impostors share it.
    """
    within_person = embeddings - compute_centres(embeddings, people)[people]
    shifts = within_person + compute_centres(within_person, cameras)[cameras]
    return _find_directions(shifts.flatten(1), damage.flatten(1), within_person.square().mean(), config)


def _find_directions(shifts: Tensor, damage: Tensor, mean_variance: Tensor, config: Nuisance | Conditions) -> Tensor:
    covariance = shifts.T @ shifts / len(shifts) + config.damaged * damage.T @ damage / max(len(damage), 1)
    variances, axes = torch.linalg.eigh(covariance)
    variances = variances[-config.directions :].clamp_min(0) + config.shrinkage * mean_variance + 1e-12
    removed_share = 1 - (variances[0] / variances).sqrt()  # 0 for the weakest, so the cut-off is smooth
    rows: Tensor = axes[:, -config.directions :].T * removed_share.sqrt()[:, None]
    return rows


def degrade_walk(masks: Masks, kind: str) -> Masks | None:
    """An aligned walk, degraded and aligned again. None if nothing of the body is left."""
    try:
        return (
            convert_masks_to_walk(degrade_masks(enlarge_and_pad(truncate_masks(masks, _DEGRADED_FRAME_COUNT)), kind))
            .clip()
            .masks
        )
    except WalkError:
        return None


def embed_degraded_walks(embedder: Embedder, corpus: Corpus, indices: list[int], kind: str) -> tuple[list[int], Floats]:
    """Degrade the walks at `indices`. Returns the indices of those that are still readable, and their embeddings."""
    walks = {index: masks for index in indices if (masks := degrade_walk(corpus.walks[index], kind)) is not None}
    degraded = Corpus([corpus.labels[index] for index in walks], list(walks.values()))
    return list(walks), embed_corpus(embedder, degraded, f"Embedding, {kind}")

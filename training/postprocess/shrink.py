"""Make a trained model smaller: prune its streams, then fit a new head that gives the embeddings it gave before."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from rich.progress import track
from torch import Tensor, nn

from gaitdef.model.embedder import Embedder
from gaitdef.model.features.field import compute_displacements, rasterise_field
from gaitdef.model.features.registration import Schedule
from gaitdef.model.network.layers import Block, ConvUnit, GaitDef, Stream, convolve_3d, max_pool
from gaitdef.model.network.presets import NetworkConfig, StreamName
from gaitdef.model.silhouette.walk import Clip
from gaitdef.training.data.corpus import Corpus, DataError
from gaitdef.training.data.datasets import console
from gaitdef.training.data.degradations import truncate_masks
from gaitdef.training.postprocess import whiten
from gaitdef.training.postprocess.whiten import write_head
from gaitdef.training.recipe import Shrink

_PRUNING_RIDGE = 1e-3  # as a fraction of the inputs' mean variance

HEAD_WALKS, _HEAD_FRAMES = 3000, 60
_PRUNING_WALKS, _PRUNING_FRAMES = 48, 24
_DEGRADED_SHARE = 0.2  # the share of walks that get a mask fault, so that the fit also holds for bad masks
_RIDGE = 1e-3  # as a share of each feature's variance


@torch.no_grad()
def prune_streams(wide: GaitDef, narrow: GaitDef, batches: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Set the streams of `narrow` so that they imitate those of `wide` on these batches of masks and fields."""
    for source, target in zip(wide.eval().streams, narrow.eval().streams, strict=True):
        weights = source.state_dict()
        target.load_state_dict(
            {name: weights[name] for name, x in target.state_dict().items() if x.shape == weights[name].shape},
            strict=False,
        )
        if source.config.widths != target.config.widths:
            _prune_stream(source, target, [field if source.reads_field else masks for masks, field in batches])


def _prune_stream(wide: Stream, narrow: Stream, inputs: list[Tensor]) -> None:
    # Each layer is fitted on the narrow network's own activations, so it also corrects the earlier layers' errors.
    wide_inputs = [wide.stem(x) for x in inputs]
    kept = select_informative_channels(wide_inputs, narrow.config.widths[0])
    _copy_channels(wide.stem, narrow.stem, kept)
    narrow_inputs, valid = (
        [x[..., kept] for x in wide_inputs],
        [torch.ones_like(x[:1, :, :1, :1, :1]) for x in wide_inputs],
    )
    layers = zip(wide.blocks, narrow.blocks, wide.config.pools, narrow.config.widths[1:], strict=True)
    for depth, (source, target, pool, width) in enumerate(layers, 1):
        has_same_inputs = wide.config.widths[:depth] == narrow.config.widths[:depth]
        assert isinstance(source, Block) and isinstance(target, Block)
        wide_inputs, narrow_inputs = (
            [max_pool(x, pool) for x in activations] for activations in (wide_inputs, narrow_inputs)
        )
        outputs = list(zip(*map(source, wide_inputs, valid, strict=True), strict=True))
        for names, output in zip(source.groups, outputs, strict=True):
            kept = select_informative_channels(output, width)
            for name in filter(target.__contains__, names):
                if has_same_inputs:
                    _copy_channels(source[name], target[name], kept)
                    continue
                pairs = zip(
                    map(source.inputs, wide_inputs, valid, strict=True),
                    map(target.inputs, narrow_inputs, valid, strict=True),
                    strict=True,
                )
                _refit_unit(source[name], target[name], kept, ((x[name], y[name]) for x, y in pairs))
        wide_inputs, narrow_inputs = (
            list(outputs[0]),
            [branches[0] for branches in map(target, narrow_inputs, valid, strict=True)],
        )


def select_informative_channels(activations: Sequence[Tensor], count: int) -> Tensor:
    """The `count` channels from which a linear map best rebuilds all of them, chosen greedily. They are in order."""
    residual = torch.stack([x.flatten(0, -2).T.cov() for x in activations]).mean(0).double()
    is_selected = torch.zeros(len(residual), dtype=torch.bool, device=residual.device)
    floor = 1e-9 * residual.trace() + 1e-30  # a dead or repeated channel has no variance left to divide by
    for _ in range(count):
        variances = residual.diagonal() + floor
        best = (residual.square().sum(0) / variances).masked_fill(is_selected, -1).argmax()
        residual, is_selected[best] = residual - residual[best].outer(residual[best]) / variances[best], True
    return is_selected.nonzero()[:, 0]


def _copy_channels(source: nn.Module, target: nn.Module, kept: Tensor) -> None:
    target.load_state_dict({name: x[kept] if x.ndim else x for name, x in source.state_dict().items()})


def _refit_unit(wide: nn.Module, narrow: nn.Module, kept: Tensor, inputs: Iterator[tuple[Tensor, Tensor]]) -> None:
    """Fit the kernel of `narrow` to the `kept` outputs of the convolution in `wide`, given each one's inputs."""
    assert isinstance(wide, ConvUnit) and isinstance(narrow, ConvUnit)
    kernel, size = wide.kernel()[kept], narrow.main.weight[0].numel()
    unknown_count = size + (narrow.norm is not None)  # a batch norm can absorb a constant
    gram = kernel.new_zeros(unknown_count, unknown_count, dtype=torch.float64)
    products = gram.new_zeros(unknown_count, len(kept))
    for wide_inputs, narrow_inputs in inputs:
        for walk, target in zip(narrow_inputs, convolve_3d(wide_inputs, kernel, None, (1, 1, 1)), strict=True):
            rows = F.pad(_extract_patches(walk, kernel.shape[2:]), (0, unknown_count - size), value=1)
            gram += rows.T @ rows
            products += rows.T @ target.flatten(0, -2)
    gram.diagonal().add_(_PRUNING_RIDGE * gram.diagonal().mean())
    solution = torch.linalg.solve(gram, products).T.float()
    narrow.main.weight.copy_(solution[:, :size].view_as(narrow.main.weight))
    if narrow.extra is not None:
        narrow.extra.weight.zero_()
    if wide.norm is not None and narrow.norm is not None and narrow.norm.running_mean is not None:
        _copy_channels(wide.norm, narrow.norm, kept)
        narrow.norm.running_mean -= solution[:, size]


def _extract_patches(x: Tensor, kernel: Sequence[int]) -> Tensor:
    """(T, H, W, C) -> one row for each position, of the inputs that a kernel of this size reads there."""
    x = F.pad(x, (0, 0, *(size // 2 for size in kernel[::-1] for _ in range(2))))
    for axis, size in enumerate(kernel):
        x = x.unfold(axis, size, 1)
    return x.flatten(3).flatten(0, 2)


def build_shrunk_config(config: NetworkConfig, cuts: Mapping[StreamName, Shrink]) -> NetworkConfig:
    changes: dict[str, object] = {"concatenate": True}
    if not config.neck:
        raise DataError("Only a network with a neck can be shrunk, which rules out the paper preset.")
    for name, cut in cuts.items():
        if (stream := config.streams.get(name)) is None or not stream.fused_stem:
            raise DataError(f"The network has no {name} stream with a fused stem, so remove shrink.{name}.")
        widths, without = cut.widths or stream.widths, (*stream.last_without, *cut.last_without)
        if len(widths) != len(stream.widths) or np.greater(widths, stream.widths).any():
            raise DataError(f"Set shrink.{name}.widths to as many widths as {list(stream.widths)}, with none larger.")
        if not set(stream.branches) - {*stream.without, *without}:
            raise DataError(f"shrink.{name}.last_without must leave one of the branches {list(stream.branches)}.")
        changes[name] = stream.model_copy(update={"widths": widths, "last_without": without})
    return config.model_copy(update=changes)


@torch.no_grad()
def shrink_network(
    wide: GaitDef,
    cuts: Mapping[StreamName, Shrink],
    corpus: Corpus,
    build_embedder: Callable[[GaitDef], Embedder],
    random: np.random.Generator,
) -> GaitDef:
    """A smaller network that imitates `wide`, and has its nuisance directions. It needs no labels."""
    narrow, wide_embedder = GaitDef(build_shrunk_config(wide.config, cuts)).eval(), build_embedder(wide.copy())
    walks = []
    for index in track(random.permutation(len(corpus.walks))[:HEAD_WALKS], "Preparing", console=console):
        masks = truncate_masks(corpus.walks[index], _HEAD_FRAMES)
        degraded = (
            whiten.degrade_walk(masks, random.choice(whiten.DEGRADATION_KINDS))
            if random.random() < _DEGRADED_SHARE
            else None
        )
        walks.append(wide_embedder.prepare(Clip.of(masks if degraded is None else degraded)))
    prune_streams(
        wide, narrow, [_build_pruning_batch(walk, wide_embedder.info.registration) for walk in walks[:_PRUNING_WALKS]]
    )
    targets = wide.raw(_compute_rows(wide_embedder, walks, "Embedding"))
    features = torch.cat(_compute_rows(build_embedder(narrow.copy()), walks, "Embedding, pruned"), -1)
    write_head(narrow, *fit_head(features, targets), wide.parts.norm())
    return narrow.copy(wide.nuisances)


def _build_pruning_batch(walk: Clip, schedule: Schedule) -> tuple[Tensor, Tensor]:
    """The masks and the field of a walk's first frames, as a batch of one."""
    masks, points = (torch.from_numpy(array[:_PRUNING_FRAMES].copy()) for array in (walk.masks, walk.points))
    moves = compute_displacements(points[:-1], points[1:], schedule)
    return masks[None, ..., None].float(), rasterise_field(points[None, :-1], moves[None])


def _compute_rows(embedder: Embedder, walks: list[Clip], title: str) -> list[Tensor]:
    """Each stream's (walks, rows, channels) output."""
    batches = [rows for walk in track(walks, title, console=console) for rows in embedder.runtime.rows([walk])]
    return [torch.cat(stream).cpu() for stream in zip(*batches, strict=True)]


def fit_head(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression of each strip of (N, strips, dim) `targets` on its row of (N, rows, channels) `features`.

    Returns the matrices and shifts for `write_head`.
    """
    # Strips are scaled to a fixed length afterwards, so what matters is each walk's error relative to its size.
    weights = F.normalize(1 / targets.flatten(1).norm(dim=1).clamp_min(1e-12), dim=0).double()[:, None]
    matrices, shifts = list[Tensor](), list[Tensor]()
    for row, strips in zip(features.unbind(1), targets.chunk(features.shape[1], 1), strict=True):
        x, y = row.double(), strips.flatten(1).double()
        x_mean, y_mean = (weights.square().T @ array for array in (x, y))
        x, y = weights * (x - x_mean), weights * (y - y_mean)
        gram = x.T @ x
        gram.diagonal().add_(_RIDGE * gram.diagonal() + 1e-7 * gram.diagonal().mean() + 1e-12)
        matrix = torch.linalg.solve(gram, x.T @ y)
        matrices += matrix.split(strips.shape[2], 1)
        shifts += (y_mean - x_mean @ matrix).view(strips.shape[1:])
    return torch.stack(matrices).float(), torch.stack(shifts).float()

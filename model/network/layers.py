"""GaitDef: streams for the silhouette, its deformation and its profile, pooled into horizontal body strips.

Activations are (B walks, T frames or steps, H rows, W columns, C channels). The fast kernels use channels-last layout,
and making that the logical shape stops the compiler from inserting transposes between them.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from gaitdef.model.features.descriptors import count_profile_channels, describe_windows, measure_rows
from gaitdef.model.network.presets import ROWS, Branches, Kernel, NetworkConfig, StreamConfig, StreamName

STEP = 3  # the stem's temporal stride: each step after it stands for this many frames
MIN_FRAMES = STEP + 1  # the fewest frames that give one step of both the masks and the field
WINDOW = 5  # frames that a fused stem reads for each step
FLOOR = 1e-3  # keeps powers and roots, and their gradients, finite
LEAK = 0.01
# The units summed for each output of a stream's last block, in the order in which the head reads them.
_OUTPUT_GROUPS = (("whole",), ("small",), ("medium",), ("large",), ("difference",), ("context", "context_time"))


def convolve_3d(x: Tensor, kernel: Tensor, bias: Tensor | None, stride: Sequence[int]) -> Tensor:
    """A 3-D convolution, padded so that a stride of 1 keeps the size. It runs as a faster 2-D one where it can."""
    padding = [(size - step + 1) // 2 for size, step in zip(kernel.shape[2:], stride, strict=True)]
    if kernel.shape[2] == 1:  # a purely spatial kernel
        kernel = kernel[:, :, 0].contiguous(memory_format=torch.channels_last)
        return apply_per_frame(x, lambda frames: F.conv2d(frames, kernel, bias, stride[1:], padding[1:]))
    if kernel.shape[3:] == (1, 1) and stride[2] == 1:  # a purely temporal kernel
        flattened = convolve_3d(x.flatten(2, 3)[:, None], kernel.transpose(2, 3), bias, (1, stride[0], 1))
        return torch.unflatten(flattened[:, 0], 2, x.shape[2:4])
    if x.shape[3] == kernel.shape[4] == 1:  # an input of one column
        return convolve_3d(x.movedim(3, 1), kernel.movedim(4, 2), bias, (1, *stride[:2])).movedim(1, 3)
    kernel = kernel.contiguous(memory_format=torch.channels_last_3d)
    return F.conv3d(x.contiguous().permute(0, 4, 1, 2, 3), kernel, bias, stride, padding).permute(0, 2, 3, 4, 1)


def apply_per_frame(x: Tensor, operation: Callable[[Tensor], Tensor]) -> Tensor:
    frames = operation(x.contiguous().flatten(0, 1).permute(0, 3, 1, 2))
    return torch.unflatten(frames.permute(0, 2, 3, 1), 0, x.shape[:2])


def apply_activation(x: Tensor, norm: nn.Module | None) -> Tensor:
    x = x if norm is None else norm(x.flatten(0, 3)).view(x.shape)
    return F.leaky_relu(x, LEAK, inplace=not torch.is_grad_enabled())


class ConvUnit(nn.Module):
    """Convolution, batch norm and LeakyReLU."""

    def __init__(
        self, inputs: int, outputs: int, kernels: tuple[Kernel, ...], norm: bool, stride: Kernel = (1, 1, 1)
    ) -> None:
        super().__init__()
        self.main = nn.Conv3d(inputs, outputs, kernels[0], stride, bias=False)
        self.extra = nn.Conv3d(inputs, outputs, kernels[1], bias=False) if kernels[1:] else None
        self.norm = nn.BatchNorm1d(outputs) if norm else None

    def kernel(self) -> Tensor:
        """The main and residual kernels added together, which gives the sum of both convolutions in one."""
        if self.extra is None:
            return self.main.weight
        margins = [
            (main_size - extra_size) // 2
            for main_size, extra_size in zip(self.main.kernel_size, self.extra.kernel_size, strict=True)
        ]
        return self.main.weight + F.pad(self.extra.weight, [margin for margin in margins[::-1] for _ in range(2)])

    def fold(self) -> None:
        self.main.weight, self.extra = nn.Parameter(self.kernel()), None
        if self.norm is not None:
            self.main, self.norm = fuse_conv_bn_eval(self.main, self.norm), None

    def forward(self, x: Tensor) -> Tensor:
        return apply_activation(convolve_3d(x, self.kernel(), self.main.bias, self.main.stride), self.norm)


class PaperStem(nn.Module):
    """A 3x3x3 convolution, then temporal aggregation."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: bool) -> None:
        super().__init__()
        self.first = ConvUnit(inputs, outputs, ((3, 3, 3),), norm)
        self.aggregate = nn.Conv3d(outputs, outputs, (STEP, 1, 1), (STEP, stride, stride), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return apply_activation(convolve_3d(self.first(x), self.aggregate.weight, None, self.aggregate.stride), None)


class FusedStem(nn.Module):
    """One convolution with the receptive field of `PaperStem`: a window of five frames, with a stride of three."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: bool) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, WINDOW, (STEP, stride, stride), bias=False)
        self.norm = nn.BatchNorm1d(outputs) if norm else None

    def fold(self) -> None:
        if self.norm is not None:
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), None

    def forward(self, x: Tensor) -> Tensor:
        # Stack each window's frames as channels, so that the fast 2-D kernels apply. On a GPU, those kernels need the
        # channels padded to a multiple of 8.
        windows = unfold_windows(x).flatten(4)
        channel_padding = -windows.shape[-1] % 8 if x.is_cuda else 0
        kernel = F.pad(self.conv.weight.flatten(1, 2), (0, 0, 0, 0, 0, channel_padding))[:, :, None]
        x = convolve_3d(F.pad(windows, (0, channel_padding)), kernel, self.conv.bias, (1, *self.conv.stride[1:]))
        return apply_activation(x, self.norm)


class ProfileStem(nn.Module):
    """Reduces each mask to one column of row measurements (see `features.profile`), and convolves those."""

    def __init__(self, outputs: int, stride: int, norm: bool) -> None:
        super().__init__()
        self.unit = ConvUnit(count_profile_channels(WINDOW), outputs, ((1, 5, 1),), norm, (1, stride, 1))

    def forward(self, x: Tensor) -> Tensor:
        channels = describe_windows(unfold_windows(measure_rows(x[..., 0])))
        outputs: Tensor = self.unit(channels[:, :, :, None].to(x.dtype))
        return outputs


def unfold_windows(x: Tensor) -> Tensor:
    """(B, frames, ...) -> (B, steps, ..., WINDOW)."""
    return F.pad(x, (0, 0) * (x.ndim - 2) + (1, 1)).unfold(1, WINDOW, STEP)


class Block(nn.ModuleDict):
    """Parallel convolution branches.

    ACFEM's branches read the steps themselves, the differences of adjacent steps, and their means. MSFEM's branches
    differ in kernel size.
    """

    def __init__(self, inputs: int, outputs: int, branches: Branches, norm: bool, *, summed: bool) -> None:
        super().__init__({name: ConvUnit(inputs, outputs, kernels, norm) for name, kernels in branches.items()})
        present = [names for group in _OUTPUT_GROUPS if (names := [name for name in group if name in branches])]
        # For each of the block's outputs, the units that are added to give it.
        self.groups = [[name for names in present for name in names]] if summed else present
        self.outputs = outputs * len(self.groups)

    def inputs(self, x: Tensor, valid: Tensor) -> dict[str, Tensor]:
        """Each unit's input, by unit name.

        `valid` is 0 at the padding steps between packed walks. Zeroing them keeps the walks independent.
        """
        x = x * valid
        inputs = dict.fromkeys(self, x)
        contexts = [name for name in ("context", "context_time") if name in self]
        if contexts or "difference" in self:
            following, paired = shift_steps(x), valid * shift_steps(valid)
            if "difference" in self:
                inputs["difference"] = (following - x) * paired
            if contexts:
                inputs |= dict.fromkeys(contexts, (following + x) * (paired / 2))
        return inputs

    def forward(self, x: Tensor, valid: Tensor) -> list[Tensor]:
        inputs = self.inputs(x, valid)
        return [sum_terms([self[name](inputs[name]) for name in names]) for names in self.groups]


def shift_steps(x: Tensor) -> Tensor:
    return F.pad(x[:, 1:], (0, 0, 0, 0, 0, 0, 0, 1))


def sum_terms(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def max_pool(x: Tensor, size: tuple[int, int]) -> Tensor:
    return x if size == (1, 1) else apply_per_frame(x, lambda frames: F.max_pool2d(frames, size))


def max_over_time(x: Tensor) -> Tensor:
    if not x.requires_grad:
        return x.amax(1)
    # Use a max pool when training, because the compiled gradient of amax is NaN in bfloat16.
    return max_pool(x.flatten(2, 3)[:, None], (x.shape[1], 1)).view(len(x), *x.shape[2:])


def average_sixth_powers(x: Tensor) -> Tensor:
    """The mean over the width of each activation's sixth power, in float32."""
    return x.clamp_min(FLOOR).float().pow(3).square().mean(3, keepdim=True)  # far faster than pow(6)


class Stream(nn.Module):
    """A stem, a series of blocks, and pooling into rows. Each block's branches are summed, except the last block's."""

    def __init__(self, name: StreamName, config: StreamConfig, network: NetworkConfig) -> None:
        super().__init__()
        self.config, self.by_mean, self.reads_field = config, network.time_pool == "mean", name == "deformation"
        stem, stem_arguments = (
            FusedStem if config.fused_stem else PaperStem,
            (config.widths[0], config.stem_stride, network.norm),
        )
        self.stem = (
            ProfileStem(*stem_arguments) if name == "profile" else stem(2 if self.reads_field else 1, *stem_arguments)
        )
        branches = {name: kernels for name, kernels in config.branches.items() if name not in config.without}
        last = {name: kernels for name, kernels in branches.items() if name not in config.last_without}
        *earlier, final = pairwise(config.widths)
        blocks = [Block(*widths, branches, network.norm, summed=True) for widths in earlier]
        blocks.append(Block(*final, last, network.norm, summed=False))
        self.blocks, self.outputs = nn.ModuleList(blocks), blocks[-1].outputs
        if not self.by_mean:
            self.p = nn.Parameter(torch.tensor(6.5))

    def steps(
        self, x: Tensor, valid: Tensor | None = None, powers: Callable[[Tensor], Tensor] = average_sixth_powers
    ) -> list[Tensor]:
        """Each branch of the last block, ready to be pooled over time. `powers` may be a faster
        `average_sixth_powers`.
        """
        outputs = [self.stem(x)]
        valid = torch.ones_like(outputs[0][:1, :, :1, :1, :1]) if valid is None else valid
        for block, pool in zip(self.blocks, self.config.pools, strict=True):
            outputs = block(max_pool(outputs[0], pool), valid)
        return [powers(x) for x in outputs] if self.by_mean else outputs

    def rows(self, pooled: Tensor) -> Tensor:
        """(B, H, W, C), pooled over time -> (B, H, C), by the generalised mean over the width."""
        if self.by_mean:
            return pooled[:, :, 0].pow(1 / 6)
        return pooled.float().clamp_min(FLOOR).pow(self.p).mean(2).pow(1 / self.p)

    def forward(self, x: Tensor) -> Tensor:
        return self.rows(torch.cat([x.mean(1) if self.by_mean else max_over_time(x) for x in self.steps(x)], -1))


def suppress_directions(embeddings: Tensor, directions: Tensor) -> Tensor:
    """Shrink (B, strips, dim) `embeddings` along each orthogonal row of `directions`, by that row's squared length."""
    flat = embeddings.flatten(1)
    return (flat - F.linear(flat, directions) @ directions).view(embeddings.shape)


class Shape(NamedTuple):
    strips: int
    dim: int


class GaitDef(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, self.shape = config, Shape(ROWS * config.heads, config.dim)
        streams = {name: Stream(name, stream, config) for name, stream in config.streams.items()}
        self.silhouette, self.deformation = streams.get("silhouette"), streams.get("deformation")
        self.profile = streams.get("profile")
        outputs = [stream.outputs for stream in self.streams]
        self._added = 0 if config.concatenate else len(outputs) - (self.profile is not None)  # see `strips`
        added, shared = outputs[: self._added] or [0], sum(outputs[self._added :])
        wide, narrow = added[0], added[-1]
        self.widen = nn.Conv1d(narrow, wide, 1, bias=False) if narrow != wide else None
        parts = torch.randn(self.shape.strips, wide // config.heads + shared, config.dim)
        self.parts = nn.Parameter(parts * 0.3 / (wide + shared) ** 0.5)
        self.neck = nn.BatchNorm1d(self.shape.strips * config.dim) if config.neck else None
        self.nuisances: Tensor | None
        size = config.nuisances, self.shape.strips * config.dim
        self.register_buffer("nuisances", torch.zeros(size) if config.nuisances else None)
        self.conditions: Tensor | None
        condition_shape = config.conditions, self.shape.strips * config.dim
        self.register_buffer("conditions", torch.zeros(condition_shape) if config.conditions else None)

        bands = torch.arange(self.shape.strips) * len(config.emphasis) // self.shape.strips
        emphasis = torch.tensor(config.emphasis)[bands]
        self.emphasis: Tensor
        self.register_buffer("emphasis", emphasis / emphasis.mean(), persistent=False)

    @property
    def streams(self) -> list[Stream]:
        return [stream for stream in (self.silhouette, self.deformation, self.profile) if stream is not None]

    def fold(self) -> None:
        """Merge residual kernels and batch norms into their convolutions. For inference only."""
        self.eval()
        for module in list(self.modules()):
            if isinstance(module, ConvUnit | FusedStem):
                module.fold()

    def strips(self, rows: list[Tensor]) -> Tensor:
        """Split each row into `heads` strips.

        The silhouette and deformation streams are added, and each strip takes its own subset of their channels. Every
        strip then gets all of the profile stream's channels. With `concatenate`, it gets all of every stream's.
        """
        heads, outputs = self.config.heads, []
        if added := rows[: self._added]:
            if self.widen is not None:
                added = [added[0], F.linear(added[1], self.widen.weight[..., 0])]
            outputs.append(sum_terms(added).unflatten(2, (-1, heads)).transpose(2, 3))
        outputs += [row[:, :, None].expand(-1, -1, heads, -1) for row in rows[self._added :]]
        return torch.cat(outputs, -1).flatten(1, 2)

    def head(self, rows: list[Tensor]) -> Tensor:
        """Each stream's (B, H, C) -> the (B, strips, dim) embedding, always in float32."""
        raw = self.raw(rows)
        return raw if self.training else self.postprocess_embedding(raw)  # the losses apply the emphasis themselves

    def raw(self, rows: list[Tensor]) -> Tensor:
        """The embedding before any scaling."""
        with torch.autocast(self.parts.device.type, enabled=False):
            embedding = torch.einsum("bsc,scd->bsd", self.strips(rows), self.parts)
            return embedding if self.neck is None else self.neck(embedding.flatten(1)).view(embedding.shape)

    def postprocess_embedding(self, raw: Tensor) -> Tensor:
        """The embedding as it is served: nuisance directions are suppressed, then strips are scaled and weighted."""
        with torch.autocast(self.parts.device.type, enabled=False):
            if self.nuisances is not None:
                raw = suppress_directions(self.scale_strips(raw), self.nuisances)
            return self.scale_strips(raw) * self.emphasis[:, None]

    def magnitude(self, raw: Tensor) -> Tensor:
        """(B,): the strips' mean length before normalisation. It is 1 for a network that does not normalise them."""
        return raw.norm(dim=-1).mean(-1) if self.config.unit else raw.new_ones(len(raw))

    def measure_residual(self, served: Tensor) -> Tensor:
        """(B,): the share of the length of each embedding in `served` that suppressing `conditions` leaves.

        The rest is what everyone with that camera and segmenter has in common. It is 1 if there are no `conditions`.
        """
        strips = served / self.emphasis[:, None]
        residual = strips if self.conditions is None else suppress_directions(strips, self.conditions)
        length: Tensor = served.norm(dim=-1).sum(-1).clamp_min(1e-12)
        residual_length: Tensor = (residual.norm(dim=-1) * self.emphasis).sum(-1)
        return residual_length / length

    def scale_strips(self, strips: Tensor) -> Tensor:
        return F.normalize(strips, dim=-1) if self.config.unit else strips

    def copy(self, nuisances: Tensor | None = None, conditions: Tensor | None = None, **changes: object) -> GaitDef:
        """A copy with the same weights, the given directions (or none), and `changes` to its configuration.

        The changes must not affect the shapes of the weights.
        """
        directions = {"nuisances": nuisances, "conditions": conditions}
        counts = {name: 0 if rows is None else len(rows) for name, rows in directions.items()}
        net = GaitDef(self.config.model_copy(update=counts | changes))
        weights = self.state_dict() | directions
        net.load_state_dict({name: tensor for name, tensor in weights.items() if tensor is not None})
        return net.eval()

    def forward(self, masks: Tensor, field: Tensor) -> Tensor:
        """(B, T, 64, 44, 1) masks of 0 and 1, and their (B, T - 1, 64, 44, 2) field -> (B, strips, dim)."""
        return self.head([stream(field if stream.reads_field else masks) for stream in self.streams])

# mypy: disable-error-code="untyped-decorator"
"""Run the network over a timeline, as fast as the device allows."""

import ctypes
import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from gaitdef.model.concurrency import checkpoint
from gaitdef.model.features.field import compute_displacements, rasterise_field
from gaitdef.model.features.registration import Schedule
from gaitdef.model.kernels import launch_kernel, parallel_kernel
from gaitdef.model.network.layers import FLOOR, Block, GaitDef
from gaitdef.model.runtime.packing import (
    Piece,
    ReceptiveField,
    Timeline,
    allocate_timeline,
    fill_timeline,
    plan_batches,
)
from gaitdef.model.runtime.winograd import use_winograd
from gaitdef.model.silhouette.walk import Clip

# `layers.average_sixth_powers` in one pass over memory. The plain form makes five, over the network's largest tensors.


@parallel_kernel
def _accumulate_mean_powers(x: NDArray[np.float32], means: NDArray[np.float32]) -> None:
    """(rows, W, C) -> (rows, C), which must start as zeros."""
    rows, width, channels = x.shape
    inverse_width = np.float32(1 / width)
    for row in prange(rows):
        for column in range(width):
            for channel in range(channels):
                value = max(x[row, column, channel], np.float32(FLOOR))
                cube = value * value * value
                means[row, channel] += cube * cube * inverse_width


def average_sixth_powers_on_cpu(x: Tensor) -> Tensor:
    means = torch.zeros(*x.shape[:3], 1, x.shape[4])
    launch_kernel(
        _accumulate_mean_powers, x.float().contiguous().flatten(0, 2).numpy(), means.view(-1, x.shape[4]).numpy()
    )
    return means


def average_sixth_powers_on_gpu(x: Tensor) -> Tensor:
    """As `layers.average_sixth_powers`. Overwrites `x`."""
    norms: Tensor = torch.linalg.vector_norm(x.clamp_min_(FLOOR), 6, 3, keepdim=True, dtype=torch.float32)
    return norms.pow_(6).div_(x.shape[3])


def select_fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    # Use bfloat16 only with native support, since emulating it is slower than float32. Ask oneDNN as well as the CPU,
    # because ONEDNN_MAX_CPU_ISA may restrict it.
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory.

    By default it returns large blocks to the system after each forward pass, and faulting them in again takes a fifth
    of the next pass. All threads share one heap, or each of their heaps would keep as much as it had ever needed.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        arena_max = -8
        ctypes.CDLL(None).mallopt(arena_max, 1)
        for option, megabytes in ((trim_threshold, 128), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)


def _checkpoint_hook(_layer: torch.nn.Module, _inputs: object) -> None:
    checkpoint()


class Runtime:
    """Runs plain PyTorch on one piece at a time, because on a CPU larger batches only overflow the cache."""

    # Timelines are padded to these lengths. Each length allocates its own kernels, which fragments the heap. Long
    # timelines waste the most memory, so their lengths are spaced further apart.
    sizes: tuple[int, ...] = (*range(1, 16), *range(16, 32, 2), *range(32, 73, 4))
    max_steps = sizes[-1]  # steps in a timeline
    max_pieces = 1  # pieces in a timeline
    powers = staticmethod(average_sixth_powers_on_cpu)

    def __init__(self, net: GaitDef, schedule: Schedule, device: torch.device, dtype: torch.dtype) -> None:
        keep_freed_memory()
        # Shrink PyTorch's kernel cache, which fragments the heap and duplicates oneDNN's own. PyTorch reads this
        # setting at each thread's first convolution.
        os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
        net.fold()
        net.requires_grad_(False).to(device)
        for stream in net.streams:
            for layers in (stream.stem, stream.blocks):
                layers.to(dtype=dtype, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        if device.type == "cpu" and dtype == torch.float32:
            use_winograd(net)
        # Add a checkpoint before each layer, because one chunk of a long walk takes longer than a whole short search.
        # Replaying a CUDA graph skips these hooks, but is fast enough not to need them.
        layers_of_blocks = (layer for block in net.modules() if isinstance(block, Block) for layer in block.values())
        for layer in (*(stream.stem for stream in net.streams), *layers_of_blocks):
            layer.register_forward_pre_hook(_checkpoint_hook)
        self.net, self.schedule, self.device, self.dtype = net, schedule, device, dtype
        # Compute the receptive field. The stem adds one step on each side. Each block adds half a kernel on each side,
        # and one more step ahead for its differences.
        depth = max(len(stream.blocks) for stream in net.streams)
        kernel_radius = max(kernels[0][0] // 2 for stream in net.streams for kernels in stream.config.branches.values())
        self.reach = ReceptiveField(1 + depth * kernel_radius, 1 + depth * (kernel_radius + 1))

    @torch.inference_mode()
    def run(self, walks: Sequence[Clip]) -> tuple[Tensor, Tensor, Tensor]:
        """The (N, strips, dim) embeddings of one or more walks, and their (N,) magnitudes and residuals."""
        raw = torch.cat([self.net.raw(rows) for rows in self.rows(walks)])
        served = self.net.postprocess_embedding(raw)
        return served, self.net.magnitude(raw), self.net.measure_residual(served)

    @torch.inference_mode()
    def rows(self, walks: Sequence[Clip]) -> Iterator[list[Tensor]]:
        """Each stream's (N, H, C) output, for a few walks at a time."""
        net = self.net
        merge = torch.add if net.config.time_pool == "mean" else torch.maximum
        # Each stream's pooled result so far, for a walk whose last chunk is still to come.
        unfinished: list[Tensor] = []
        for batch in plan_batches([len(walk) for walk in walks], self.max_steps, self.max_pieces, self.reach):
            checkpoint()
            pooled = self.pool(batch, walks)
            for index, piece in enumerate(batch):
                for x, partial_result in zip(pooled, unfinished, strict=False):
                    x[index] = merge(x[index], partial_result)
                unfinished = [] if piece.last else [x[index] for x in pooled]
            ends = [piece.last for piece in batch]
            if any(ends):
                completed = pooled if all(ends) else [x[torch.tensor(ends)] for x in pooled]
                yield [stream.rows(x) for stream, x in zip(net.streams, completed, strict=True)]

    def pool(self, batch: list[Piece], walks: Sequence[Clip]) -> list[Tensor]:
        """For each stream, (pieces, H, W, C): a piece's maximum over time, or its contribution to its walk's mean."""
        steps = sum(piece.steps for piece in batch)
        timeline = allocate_timeline(
            next(size for size in self.sizes if size >= steps), len(batch), self.schedule.points
        )
        fill_timeline(timeline, batch, walks)
        return self.forward(*map(torch.from_numpy, timeline))

    def forward(
        self, masks: Tensor, points: Tensor, joined: Tensor, valid: Tensor, bounds: Tensor, steps: Tensor
    ) -> list[Tensor]:
        pooled = []
        for stream in self.net.streams:
            index, x = (1, self.field(points, joined)) if stream.reads_field else (0, masks[None, ..., None])
            branches = stream.steps(x.to(self.dtype), valid[index].to(self.dtype).view(1, -1, 1, 1, 1), self.powers)
            x = torch.cat([self.reduce(branch[0], bounds[index], stream.by_mean) for branch in branches], -1)
            pooled.append(x / steps[index].view(-1, 1, 1, 1) if stream.by_mean else x)
        return pooled

    def field(self, points: Tensor, joined: Tensor) -> Tensor:
        displacements = compute_displacements(points[:-1], points[1:], self.schedule)
        return rasterise_field(points[None, :-1], torch.where(joined[:, None, None], displacements, 0)[None])

    def reduce(self, x: Tensor, bounds: Tensor, add: bool) -> Tensor:
        pieces = [x[start:stop] for start, stop in bounds.view(-1, 2).tolist()]
        return torch.stack([piece.sum(0) if add else piece.amax(0) for piece in pieces])


class Graph:
    """One size of timeline, recorded as a CUDA graph."""

    def __init__(self, runtime: Runtime, steps: int, pieces: int, memory_pool: Any) -> None:
        self.steps, self.pieces = steps, pieces
        shapes = allocate_timeline(steps, pieces, runtime.schedule.points)
        self.pinned = [torch.from_numpy(array).pin_memory() for array in shapes]
        self.timeline = Timeline(*(tensor.numpy() for tensor in self.pinned))
        self.inputs = [tensor.to(runtime.device) for tensor in self.pinned]
        runtime.forward(*self.inputs)  # kernels load and compile on first use, which a graph cannot record
        self.graph, self.copied = torch.cuda.CUDAGraph(), torch.cuda.Event()
        with torch.cuda.graph(self.graph, memory_pool, capture_error_mode="thread_local"):
            self.pooled = runtime.forward(*self.inputs)

    def run(self, batch: list[Piece], walks: Sequence[Clip]) -> list[Tensor]:
        self.copied.synchronize()  # wait until the previous batch has been copied out of the pinned buffers
        fill_timeline(self.timeline, batch, walks)
        for device_tensor, host_tensor in zip(self.inputs, self.pinned, strict=True):
            device_tensor.copy_(host_tensor, non_blocking=True)
        self.copied.record()
        self.graph.replay()
        return [pooled[: len(batch)].clone() for pooled in self.pooled]


class CudaRuntime(Runtime):
    """Pads timelines to a few sizes, each recorded as a CUDA graph at start-up, so that a new length never stalls."""

    sizes = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
    max_steps = sizes[-1]
    max_pieces = max_steps // 16
    powers = staticmethod(average_sixth_powers_on_gpu)

    def __init__(self, net: GaitDef, schedule: Schedule, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(net, schedule, device, dtype)
        with torch.cuda.device(device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            memory_pool = torch.cuda.graph_pool_handle()
            # Record the largest graph first, so that the others can reuse its memory.
            self.graphs = [Graph(self, steps, steps // 16, memory_pool) for steps in self.sizes[::-1]][::-1]

    def pool(self, batch: list[Piece], walks: Sequence[Clip]) -> list[Tensor]:
        steps = sum(piece.steps for piece in batch)
        graph = next(graph for graph in self.graphs if graph.steps >= steps and graph.pieces >= len(batch))
        with torch.cuda.device(self.device):
            return graph.run(batch, walks)

    def reduce(self, x: Tensor, bounds: Tensor, add: bool) -> Tensor:
        return torch.segment_reduce(x, "sum" if add else "max", offsets=bounds, unsafe=True)[::2]

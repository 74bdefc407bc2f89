"""The model's part of `benchmarks.speed`: each stage, whole embeddings, the published form and the peers."""

import runpy
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, pairwise, product
from pathlib import Path

import numpy as np
import torch

from gaitdef.model.embedder import Embedder
from gaitdef.model.features.field import compute_displacements, rasterise_field, sample_contour_points
from gaitdef.model.features.registration import SCHEDULES, register_points
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.presets import PRESETS
from gaitdef.model.runtime.runner import select_fastest_dtype
from gaitdef.model.silhouette.walk import Clip

Row = dict[str, object]
BATCH_SIZE = 16


def measure_median_ms(call: Callable[[], object], seconds: float, warm_up: int = 2) -> float:
    """The median time of `call`, repeated for `seconds` after the warm-up. It waits for the GPU after each call."""
    times: list[float] = []
    while len(times) <= warm_up or sum(times[warm_up:]) < seconds:
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return round(1000 * float(np.median(times[warm_up:])), 2)


def measure_stages(embedder: Embedder, clips: list[Clip], seconds: float) -> Row:
    prepared = [embedder.prepare(clip) for clip in clips]
    points = torch.from_numpy(prepared[0].points).to(embedder.device)
    clip_cycle, inputs = cycle(clips), cycle(prepared)
    return {
        "frames": len(clips[0].masks),
        "contours_ms": measure_median_ms(lambda: embedder.prepare(next(clip_cycle)), seconds / 4),
        "registration_ms": measure_median_ms(
            lambda: compute_displacements(points[:-1], points[1:], embedder.info.registration), seconds / 4
        ),
        "registration_and_network_ms": measure_median_ms(lambda: embedder.embed([next(inputs)]), seconds),
        "masks_to_embedding_ms": measure_median_ms(
            lambda: embedder.embed([embedder.prepare(next(clip_cycle))]), seconds
        ),
    }


def measure_batches(embedder: Embedder, clips: list[Clip], seconds: float) -> Row:
    """Masks to embeddings, with the next batch's contours traced while this one is on the device."""
    batch = (clips * 64)[: max(2, 4 * embedder.frame_budget // len(clips[0].masks))]
    with ThreadPoolExecutor(4) as pool:
        pending = [pool.map(embedder.prepare, batch)]

        def embed_batch() -> None:
            inputs = list(pending.pop())
            pending.append(pool.map(embedder.prepare, batch))
            embedder.embed(inputs)

        rate = 1000 * len(batch) / measure_median_ms(embed_batch, seconds, warm_up=1)
    return {"frames": len(clips[0].masks), "batch": len(batch), "walks_per_second": round(rate, 1)}


@torch.inference_mode()
def measure_published_network(clip: Clip) -> Row:
    """The paper's network in float32, with random weights, and Chui's schedule pair by pair. On the CPU."""
    net, schedule = GaitDef(PRESETS["paper"]).eval(), SCHEDULES["chui"]
    points = torch.from_numpy(sample_contour_points(clip.masks, schedule.points)).float()
    start = time.perf_counter()
    moves = torch.cat([register_points(a[None], b[None], schedule) for a, b in pairwise(points)])
    registration = round(1000 * (time.perf_counter() - start), 2)
    inputs = torch.from_numpy(clip.masks).float()[None, ..., None], rasterise_field(points[None, :-1], moves[None])
    network = measure_median_ms(lambda: net(*inputs), 0, warm_up=1)
    return {"frames": len(points), "registration_ms": registration, "network_ms": network}


@torch.inference_mode()
def measure_peer_networks(file: Path, clips: list[Clip], device: torch.device, seconds: float) -> Iterator[Row]:
    """Time other networks. `file` defines NETWORKS, a dict of modules that take (B, T, 64, 44) masks.

    Each runs in the type that gaitdef uses on this device, and also in float32 if that type is bfloat16.
    """
    on_gpu = device.type == "cuda"
    fastest = select_fastest_dtype(device)
    dtypes = [torch.float32, fastest] if fastest == torch.bfloat16 else [fastest]
    for (name, network), dtype in product(runpy.run_path(str(file))["NETWORKS"].items(), dtypes):
        network.eval().to(device, dtype)
        for clip in clips:
            masks = torch.from_numpy(clip.masks).to(device, dtype)[None]
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                row = {"peer": name, "precision": str(dtype).removeprefix("torch."), "frames": len(clip.masks)}
                row["network_ms"] = measure_median_ms(lambda run=network, x=masks: run(x), seconds)
                if on_gpu and len(clip.masks) <= 100:
                    elapsed_ms = measure_median_ms(
                        lambda run=network, x=masks: run(x.repeat(BATCH_SIZE, 1, 1, 1)), seconds
                    )
                    row["walks_per_second"] = round(1000 * BATCH_SIZE / elapsed_ms, 1)
            yield row

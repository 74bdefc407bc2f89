"""Turns clips into embeddings. The service and evaluation both use this one path."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gaitdef.model.concurrency import checkpoint
from gaitdef.model.features.descriptors import encode_cadence_strip, estimate_stride_frames
from gaitdef.model.features.field import sample_contour_points
from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.model.network.layers import MIN_FRAMES, STEP, GaitDef, Shape
from gaitdef.model.network.model_file import ModelInfo, compute_fingerprint, load_model
from gaitdef.model.runtime.devices import choose_device
from gaitdef.model.runtime.runner import CudaRuntime, Runtime, select_fastest_dtype
from gaitdef.model.silhouette.transforms import build_perturbed_walks, face_left
from gaitdef.model.silhouette.walk import Clip

__all__ = ["TRIAL_CLIP", "Embedder", "EmbeddingBatch"]

TRIAL_CLIP = Clip.of(np.ones((MIN_FRAMES, HEIGHT, WIDTH), np.uint8))  # the smallest input that runs every layer
_FRAMES_PER_CHECKPOINT = 64


class EmbeddingBatch(NamedTuple):
    embeddings: NDArray[np.float32]  # (N, strips, dim)
    # (N,): the strips' mean length before scaling. It is large for masks unlike the training data, so it serves as a
    # measure of quality: see `gallery.scoring.calibration`.
    magnitudes: NDArray[np.float32]
    residuals: NDArray[np.float32] | None = None  # (N,), from `GaitDef.measure_residual`, if the model has conditions

    def select_rows(self, rows: slice) -> EmbeddingBatch:
        residuals = None if self.residuals is None else self.residuals[rows]
        return EmbeddingBatch(self.embeddings[rows], self.magnitudes[rows], residuals)


class Embedder:
    """Embeds walks. Many threads may call `prepare` at once, but only one at a time may call `embed` or `measure`.

    `measure` is re-entrant: a checkpoint handler that runs inside it may call it again, without affecting either
    result.
    """

    def __init__(
        self, model: Path | tuple[GaitDef, ModelInfo] | None = None, device: str = "auto", *, exact: bool = False
    ) -> None:
        """`model` is a model file, or a loaded network that the embedder will modify in place.

        `exact` forces float32 even where a lower precision would be faster.
        """
        self.device = choose_device(device)
        net, self.info = model if isinstance(model, tuple) else load_model(model)
        self.fingerprint, self.calibration = compute_fingerprint(net, self.info), self.info.calibration
        # Format 1 calibrations identify their weights by the fingerprint for preprocessing version 1.
        self.first_fingerprint = compute_fingerprint(net, self.info, 1)
        self.cadence = net.config.cadence
        self.shape = Shape(net.shape.strips + bool(self.cadence), net.shape.dim)
        dtype = torch.float32 if exact else select_fastest_dtype(self.device)
        runtime = CudaRuntime if self.device.type == "cuda" else Runtime
        self.runtime = runtime(net, self.info.registration, self.device, dtype)
        self.frame_budget = self.runtime.max_steps * STEP

    @property
    def conditions(self) -> NDArray[np.float32]:
        """The (directions, strips, dim) condition directions, without the cadence strip. There may be none."""
        net = self.runtime.net
        rows = torch.zeros(0, *net.shape) if net.conditions is None else net.conditions.view(-1, *net.shape)
        return rows.cpu().numpy()

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.info.name,
            "fingerprint": self.fingerprint,
            "preset": self.info.preset,
            "embedding": self.shape._asdict(),
            "device": str(self.device),
            "precision": str(self.runtime.dtype).removeprefix("torch."),
            "preprocessing": self.info.preprocessing.model_dump(mode="json"),
            "registration": self.info.registration.model_dump(mode="json"),
            "training": self.info.training.model_dump(mode="json", include={"data", "terms", "iterations"}),
        }

    def warm_up(self) -> None:
        self.embed([self.prepare(TRIAL_CLIP)])

    def prepare(self, clip: Clip) -> Clip:
        if len(clip.masks) < MIN_FRAMES:  # only evaluation gets here: the service refuses such walks
            clip = Clip.of(clip.masks[np.arange(MIN_FRAMES) % len(clip.masks)])
        masks = face_left(clip.masks) if self.info.preprocessing.face_left else clip.masks
        stride = estimate_stride_frames(masks) if self.cadence else None
        return Clip(masks, clip.joined, sample_contour_points(masks, self.info.registration.points), stride)

    def perturb_walk(self, walk: Clip) -> list[Clip]:
        """The walk's perturbed copies (see `silhouette.transforms`), which keep its direction and cadence.

        A model with condition directions needs none.
        """
        if self.runtime.net.conditions is not None:
            return []
        count = self.info.registration.points
        chunks = []
        for start in range(0, len(walk), _FRAMES_PER_CHECKPOINT):
            checkpoint()
            chunks.append(build_perturbed_walks(walk.masks[start : start + _FRAMES_PER_CHECKPOINT]))
        copies = map(np.concatenate, zip(*chunks, strict=True))
        return [replace(walk, masks=masks, points=sample_contour_points(masks, count)) for masks in copies]

    def embed(self, walks: Sequence[Clip]) -> NDArray[np.float32]:
        """(N, strips, dim). A walk's embedding does not depend on the others, beyond rounding."""
        return self.measure(walks).embeddings

    def measure(self, walks: Sequence[Clip]) -> EmbeddingBatch:
        if not walks:
            return EmbeddingBatch(np.empty((0, *self.shape), np.float32), np.empty(0, np.float32))
        served, magnitudes, residuals = self.runtime.run(walks)
        # On a GPU the line above only queues work, so the CPU computes the cadence strips in the meantime.
        cadences = [self.cadence * encode_cadence_strip(walk.stride, self.shape.dim) for walk in walks if self.cadence]
        embeddings = served.cpu().numpy()
        if cadences:
            embeddings = np.concatenate([embeddings, np.stack(cadences)[:, None]], 1)
        has_conditions = self.runtime.net.conditions is not None
        return EmbeddingBatch(embeddings, magnitudes.cpu().numpy(), residuals.cpu().numpy() if has_conditions else None)

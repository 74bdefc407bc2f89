"""Seeded corpora of simulated walks. Every person of a group is filmed by the same cameras, in the same order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.progress import track
from torch import Tensor

from gaitdef.model.runtime.runner import select_fastest_dtype
from gaitdef.model.silhouette.walk import MODEL_FPS, compute_frame_indices, interpolate_frames
from gaitdef.training.data.corpus import Corpus, Label, PackedWalks
from gaitdef.training.data.datasets import console
from gaitdef.training.recipe import Cameras, Synthetic
from gaitdef.training.simulation.cameras import align_levels, film_ellipsoids, film_masks, segment_coverage
from gaitdef.training.simulation.kinematics import LATENT_SIZE, RandomParameters
from gaitdef.training.simulation.walkers import build_walkers

_SLOW_FPS = (5, 15)
_MAX_RESEMBLANCE = 0.7  # the correlation of each person's latents with their group's is at most this


@dataclass(frozen=True)
class Simulator:
    cameras: Cameras
    frame_count: int  # of each simulated walk
    seed: tuple[int, ...]
    device: torch.device

    def film_synthetic(self, synthetic: Synthetic, take_count: int = 1) -> Corpus:
        """Film each synthetic person `take_count` times with each of their group's cameras."""
        labels = [
            Label(f"synthetic-{group:04}-{person:03}", f"take-{take}", f"camera-{group:04}-{camera:03}")
            for group in range(synthetic.groups)
            for take in range(take_count)
            for camera in range(synthetic.cameras)
            for person in range(synthetic.people)
        ]
        groups = track(range(synthetic.groups), "Simulating walkers", console=console)
        walks = (walk for group in groups for walk in self._film_group(synthetic, group, take_count))
        return Corpus(labels, PackedWalks(walks))

    def film_real(self, corpus: Corpus, weights: NDArray[np.float64], camera_count: int) -> Corpus:
        """Film one walk of each person of `corpus` with each camera. `weights` are the walks' odds of being chosen.

        A camera takes the walk at one quantile of each person's, so in a tidy data set all have the same view.
        """
        indices_by_person = defaultdict(list)
        for index, label in enumerate(corpus.labels):
            indices_by_person[label.person].append(index)
        random = np.random.default_rng(self.seed)
        quantiles = random.random(camera_count)
        sources = np.empty((camera_count, len(indices_by_person)), np.intp)
        for column, indices in enumerate(indices_by_person.values()):
            edges = weights[indices].cumsum()
            sources[:, column] = np.take(indices, np.searchsorted(edges[:-1], quantiles * edges[-1]))

        def crop_walk(masks: NDArray[np.uint8]) -> NDArray[np.uint8]:
            start = random.integers(max(len(masks) - self.frame_count, 0) + 1)
            return masks.take(start + np.arange(self.frame_count), 0, mode="wrap")

        def film_people() -> Iterator[NDArray[Any]]:
            for camera, indices in enumerate(track(sources, "Simulating cameras", console=console)):
                masks = torch.from_numpy(np.stack([crop_walk(corpus.walks[index]) for index in indices]))
                with self._seed_torch(1, camera):
                    condition = self._draw_latents(1).expand(len(masks), -1)
                    walks = self._film(film_masks, masks.to(self.device).float(), condition)
                yield from walks

        return Corpus([corpus.labels[index] for index in sources.flat], PackedWalks(film_people()))

    def _film_group(self, synthetic: Synthetic, group: int, take_count: int) -> Iterable[NDArray[Any]]:
        person_count, camera_count = synthetic.people, synthetic.cameras
        with self._seed_torch(0, group):
            # The people at one site resemble each other more than people in general do.
            resemblance = _MAX_RESEMBLANCE * float(torch.rand(()))
            common, own = self._draw_latents(person_count + 1, 2 * LATENT_SIZE).split([1, person_count])
            identity = (resemblance * common + (1 - resemblance**2) ** 0.5 * own).clamp(-2.4, 2.4)
            # At half of the cameras, people wear their usual outfit. At a quarter, all wear one uniform. At the rest,
            # each has changed some of their clothes.
            usual, uniform = self._draw_latents(person_count), self._draw_latents(camera_count)[:, None]
            other = self._draw_latents(camera_count * person_count).view(camera_count, person_count, -1)
            changed = torch.where(torch.rand_like(other) < 0.4 + 0.6 * torch.rand_like(other[..., :1]), other, usual)
            kind = torch.arange(camera_count, device=self.device)[:, None, None] % 4
            outfit = torch.where(kind < 2, usual, torch.where(kind == 2, changed, uniform)).flatten(0, 1)
            condition = self._draw_latents(camera_count).repeat_interleave(person_count, 0)
            walks = []
            for _ in range(take_count):
                ellipsoids = build_walkers(identity.repeat(camera_count, 1), outfit, self.frame_count)
                walks += self._film(film_ellipsoids, ellipsoids, condition)
            return walks

    def _film(
        self, camera: Callable[[Tensor, Tensor, float], Tensor], scenes: Tensor, condition: Tensor
    ) -> list[NDArray[Any]]:
        """Pass `scenes` through `camera`, and then through each `condition`'s segmenter and frame rate."""
        on_cpu = self.device.type == "cpu"
        chunk_size = max((512 if on_cpu else 16_384) // self.frame_count, 1)  # on a CPU, a chunk fits in the cache
        dtype, walks = select_fastest_dtype(self.device), list[NDArray[Any]]()
        for scene_chunk, conditions in zip(scenes.split(chunk_size), condition.split(chunk_size), strict=True):
            coverage = camera(scene_chunk, conditions, self.cameras.raised)
            with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
                masks = align_levels(segment_coverage(coverage, conditions, self.cameras.smooth))
            walks += list(masks.cpu().numpy().view(np.uint8))
        rate = RandomParameters(condition[:, -2:])
        fps = torch.where(rate.bernoulli(self.cameras.slow) > 0, rate.uniform(*_SLOW_FPS), MODEL_FPS)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(resample_walk, walks, fps.flatten().tolist()))

    def _draw_latents(self, row_count: int, size: int = LATENT_SIZE) -> Tensor:
        return torch.randn(row_count, size, device=self.device)

    @contextmanager
    def _seed_torch(self, *keys: int) -> Iterator[None]:
        with torch.random.fork_rng([] if self.device.type == "cpu" else [self.device]):
            torch.manual_seed(np.random.SeedSequence([*self.seed, *keys]).generate_state(1)[0])
            yield


def resample_walk(masks: NDArray[np.uint8], fps: float) -> NDArray[np.uint8]:
    """Keep the frames that a camera at `fps` would take, and interpolate the others as the service does."""
    if fps >= MODEL_FPS:
        return masks
    kept = np.unique(np.append(np.arange(0, len(masks) - 1, MODEL_FPS / fps).round(), len(masks) - 1))
    return interpolate_frames(masks[kept.astype(np.intp)], compute_frame_indices(kept))

"""Score a model on labelled walks, embedded as the service embeds them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.progress import track

from gaitdef.gallery.embedding import compute_distance_matrix
from gaitdef.model.embedder import Embedder
from gaitdef.model.network.model_file import ModelInfo
from gaitdef.model.silhouette.walk import Clip
from gaitdef.training.data.corpus import Corpus, DataError, Label
from gaitdef.training.data.datasets import console
from gaitdef.training.evaluation.protocols import Protocol

Distances = NDArray[np.float32]
Names = NDArray[np.str_]
MAX_RANK = 20
FALSE_MATCH_RATES = (0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0)

BATCH_SIZE = 64


# Accuracy figures from a (probes, gallery) table of distances. All are percentages.


def score_per_view(
    distances: Distances, same_person: NDArray[np.bool_], probe_cameras: Names, gallery_cameras: Names
) -> dict[str, float]:
    """For each probe camera, rank-1 against each other camera's gallery alone, averaged."""
    is_correct = {}
    for camera in np.unique(gallery_cameras):
        in_camera = gallery_cameras == camera
        is_correct[camera] = same_person[:, in_camera][np.arange(len(same_person)), distances[:, in_camera].argmin(1)]
    return {
        str(camera): 100 * float(np.mean(accuracies))
        for camera in np.unique(probe_cameras)
        if (
            accuracies := [
                flags[probe_cameras == camera].mean()
                for gallery_camera, flags in is_correct.items()
                if gallery_camera != camera
            ]
        )
    }


def compute_mean_average_precision(distances: Distances, same_person: NDArray[np.bool_]) -> float:
    """Mean average precision over gallery walks. Walks at an infinite distance are ignored."""
    relevant = np.take_along_axis(same_person & np.isfinite(distances), distances.argsort(1, kind="stable"), 1)
    precision = relevant.cumsum(1) / np.arange(1, relevant.shape[1] + 1)
    return 100 * float(np.mean((precision * relevant).sum(1) / relevant.sum(1).clip(1)))


def score_by_person(distances: Distances, probes: Names, gallery: Names) -> dict[str, Any]:
    """Rank-k accuracy, and the miss rate at each false match rate. A person's distance is their nearest walk's.

    Impostor scores come from the same probes, each with its own person removed from the gallery.
    """
    people = np.unique(gallery)
    nearest = np.stack([distances[:, gallery == person].min(1) for person in people], 1)
    is_genuine = probes[:, None] == people
    genuine, impostors = np.where(is_genuine, nearest, np.inf).min(1), np.where(is_genuine, np.inf, nearest)
    # An impostor at the genuine distance counts as closer.
    closer_count = np.where(np.isfinite(genuine), (impostors <= genuine[:, None]).sum(1), np.inf)
    nearest_impostors = np.sort(impostors.min(1))
    thresholds = {rate: nearest_impostors[int(rate / 100 * len(nearest_impostors))] for rate in FALSE_MATCH_RATES}
    return {
        "rank": {k: 100 * float(np.mean(closer_count < k)) for k in range(1, MAX_RANK + 1)},
        "misses": {
            rate: 100 * float(np.mean((closer_count > 0) | (genuine >= threshold)))
            for rate, threshold in thresholds.items()
        },
    }


def reject_training_people(info: ModelInfo, people: Iterable[str]) -> None:
    if overlap := sorted(set(people) & set(info.training.people)):
        raise DataError(
            f"The model was trained on {len(overlap)} of these people, from {overlap[0]} to {overlap[-1]} "
            f"({info.training.data}), so its figures would be too good. Leave them out with --people. "
            "If these are other people with the same names, say so with --other-people."
        )


def embed_corpus(embedder: Embedder, corpus: Corpus, title: str = "Embedding") -> NDArray[np.float32]:
    """Embed every walk, giving an array of shape (walks, strips, dim)."""
    embeddings = np.empty((len(corpus.walks), *embedder.shape), np.float32)
    with ThreadPoolExecutor(4) as pool:
        for start in track(range(0, len(embeddings), BATCH_SIZE), title, console=console):
            clips = map(Clip.of, corpus.walks[start : start + BATCH_SIZE])
            embeddings[start : start + BATCH_SIZE] = embedder.embed(list(pool.map(embedder.prepare, clips)))
    return embeddings


def check_cases(labels: Sequence[Label], protocol: Protocol) -> None:
    cameras = np.array([protocol.camera(label) for label in labels]) if protocol.camera else None
    for name, (probes, gallery) in protocol.cases(labels).items():
        if not (probes.any() and gallery.any()) or (cameras is not None and len(set(cameras[probes | gallery])) < 2):
            raise DataError(
                f"The case {name} lacks probes, a gallery or a second view among walks such as {'/'.join(labels[0])}. "
                "Check the layout and --protocol; the generic one needs two walks of a person."
            )


def score_protocol(labels: Sequence[Label], embeddings: NDArray[np.float32], protocol: Protocol) -> dict[str, Any]:
    """Score each of the protocol's cases. If it has cameras, walks from a probe's own camera are excluded."""
    people = np.array([label.person for label in labels])
    cases = {}
    for name, (probes, gallery) in protocol.cases(labels).items():
        distances = compute_distance_matrix(embeddings[probes], embeddings[gallery])
        same_person, views = people[probes, None] == people[gallery], {}
        if protocol.camera:
            cameras = np.array([protocol.camera(label) for label in labels])
            views = score_per_view(distances, same_person, cameras[probes], cameras[gallery])
            distances[cameras[probes, None] == cameras[gallery]] = np.inf
        person_scores = score_by_person(distances, people[probes], people[gallery])
        cases[name] = {
            "probes": int(probes.sum()),
            "gallery": int(gallery.sum()),
            "rank1": float(np.mean(list(views.values()))) if views else person_scores["rank"][1],
            "views": views,
            "map": compute_mean_average_precision(distances, same_person),
            **person_scores,
        }
    return {
        "people": len(set(people)),
        "mean": float(np.mean([case["rank1"] for case in cases.values()])),
        "cases": cases,
    }

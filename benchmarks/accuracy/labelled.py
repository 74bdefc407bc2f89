"""Labelled walks as the service would take them: read, checked, and embedded once."""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy.cached import CachedEmbedder
from benchmarks.accuracy.site_data import ENROLLED, LabelledWalk
from gaitdef.gallery.scoring.calibration import MIN_QUALITY, compute_quality
from gaitdef.model.embedder import Embedder
from gaitdef.model.errors import WalkError
from gaitdef.model.silhouette.reading import read_array_walk
from gaitdef.model.silhouette.walk import Clip
from gaitdef.service.pipeline.calibration import load_calibration
from gaitdef.training.calibration.calibrate import embed_sample
from gaitdef.training.calibration.trials import Sample, Trials
from gaitdef.training.data.corpus import Label
from gaitdef.training.data.degradations import Masks


@dataclass(frozen=True)
class EvaluatedWalk:
    label: Label
    role: str
    sample: Sample | None  # None if it is refused even as a probe
    enrols: bool


def build_parser(description: str | None, data: str = "CASIA-B, as 100/nm-01/090.npy") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help=data)
    parser.add_argument("--people", default="100-124", help="which CASIA-B people to use")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--cache", type=Path, help="a directory to keep embeddings in between runs")
    return parser


def read_accepted_clip(masks: Masks, **timing: Any) -> tuple[Clip | None, bool]:
    """Returns the clip, or None if the walk is refused even as a probe, and whether it is also fit to enrol."""
    for purpose in ("enrol", "identify"):
        with suppress(WalkError):
            return read_array_walk(masks, purpose=purpose, **timing).clip(), purpose == "enrol"
    return None, False


class WalkEvaluator:
    def __init__(self, model: Path | None, cache: Path | None) -> None:
        self.embedder = CachedEmbedder(model, cache) if cache else Embedder(model)
        if (calibration := load_calibration(self.embedder)) is None:
            raise SystemExit(1)
        self.calibration = calibration

    def evaluate_masks(self, label: Label, role: str, masks: Masks, **timing: Any) -> EvaluatedWalk:
        """Check and embed one walk. Its impostor scale is measured only if its role is `ENROLLED`."""
        clip, enrols = read_accepted_clip(masks, **timing)
        if clip is None:
            return EvaluatedWalk(label, role, None, False)
        walk = self.embedder.prepare(clip)
        sample = embed_sample(
            self.embedder, label, [walk, *(self.embedder.perturb_walk(walk) if role == ENROLLED else [])]
        )
        return EvaluatedWalk(
            label, role, sample, enrols and compute_quality(sample.magnitude, self.calibration) >= MIN_QUALITY
        )

    def evaluate_labelled_walk(self, walk: LabelledWalk, step: int = 1) -> EvaluatedWalk:
        """Check and embed every `step`-th frame of a walk, as a slower camera would have filmed it."""
        masks, seconds = walk.load()
        return self.evaluate_masks(walk.label, walk.role, masks[::step], timestamps=seconds[::step].tolist())


def select_answered(walks: Iterable[EvaluatedWalk]) -> list[EvaluatedWalk]:
    return [walk for walk in walks if walk.sample is not None]


def build_trials(probes: Sequence[EvaluatedWalk], gallery: Sequence[EvaluatedWalk]) -> Trials:
    return Trials([walk.sample for walk in probes], [walk.sample for walk in gallery])


def format_rate(outcomes: Sequence[bool]) -> str:
    return f"{sum(outcomes)}/{len(outcomes)} ({np.mean(outcomes):.1%})" if outcomes else "none"

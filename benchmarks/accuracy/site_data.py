"""The labelled walks of five sites, each split into those that are enrolled and those that probe.

Every site is a subdirectory of the data directory, and any may be absent:

casia-b/100/nm-01/090.npy               aligned masks
casia-a/fyc/00_1/*.png                  raw masks
casia-c/001/fn00/*.png                  raw masks
kth/person01/d1-1/*.png                 a learned segmenter's masks, for each pass of each video
h36m/s01/act14-01-0/ca01/*.png          the same at 10 fps, for pieces of each take of each action
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from gaitdef.model.silhouette.walk import MODEL_FPS
from gaitdef.training.data.corpus import Label
from gaitdef.training.data.datasets import build_people_filter
from gaitdef.training.data.degradations import Masks

ENROLLED, PLAIN = "enrolled", "plain"  # the other roles are harder kinds of probe
_TURNING_VIEWS = ("036", "054", "072", "090", "108", "126", "144")
_FRAMES_PER_VIEW = 25


@dataclass(frozen=True)
class LabelledWalk:
    label: Label
    role: str
    paths: tuple[Path, ...]  # a directory of frames, an array, or the arrays of the views that a turning walk joins
    fps: float = MODEL_FPS

    def load(self) -> tuple[Masks, np.ndarray]:
        """The masks, and the second at which each was filmed."""
        if self.paths[0].is_dir():
            files = sorted(self.paths[0].glob("*.png"))
            numbers = np.array([int(file.stem.rpartition("-")[2]) for file in files])
            return np.array([Image.open(file).convert("L") for file in files]), (numbers - numbers[0]) / self.fps
        views = [np.load(path) for path in self.paths]
        masks = views[0] if len(views) == 1 else np.concatenate([view[-_FRAMES_PER_VIEW:] for view in views])
        return masks, np.arange(len(masks)) / self.fps


def read_casia_b(root: Path, people: str) -> Iterator[LabelledWalk]:
    for file in sorted(root.glob("*/*/*.npy")):
        person, condition = file.parts[-3:-1]
        role = {"bg": "bag", "cl": "coat"}.get(condition[:2], ENROLLED if condition < "nm-05" else PLAIN)
        if build_people_filter(people)(person):
            yield LabelledWalk(Label(person, condition, file.stem), role, (file,))


def read_turning_walks(root: Path, people: str) -> Iterator[LabelledWalk]:
    """Walks that turn, made by joining a second from each of seven CASIA-B views."""
    for directory in sorted(root.glob("*/nm-0[1256]")):
        views = tuple(directory / f"{view}.npy" for view in _TURNING_VIEWS)
        if build_people_filter(people)(directory.parent.name) and all(view.exists() for view in views):
            yield LabelledWalk(
                Label(directory.parent.name, directory.name, ""), ENROLLED if directory.name < "nm-05" else PLAIN, views
            )


def read_casia_a(root: Path) -> Iterator[LabelledWalk]:
    for directory in sorted(root.glob("*/*_[1-4]")):
        view, _, take = directory.name.partition("_")
        yield LabelledWalk(Label(directory.parent.name, take, view), ENROLLED if take < "3" else PLAIN, (directory,))


def read_casia_c(root: Path) -> Iterator[LabelledWalk]:
    for directory in sorted(root.glob("*/f*")):
        plain = ENROLLED if directory.name < "fn02" else PLAIN
        role = {"fb": "bag", "fq": "quick", "fs": "slow"}.get(directory.name[:2], plain)
        yield LabelledWalk(Label(directory.parent.name, directory.name, ""), role, (directory,))


def read_kth(root: Path) -> Iterator[LabelledWalk]:
    for directory in sorted(root.glob("*/d[1-4]-*")):
        plain = ENROLLED if directory.name < "d1-3" else PLAIN
        role = {"d2": "zooming", "d3": "other clothes", "d4": "indoors"}.get(directory.name[:2], plain)
        yield LabelledWalk(Label(directory.parent.name, directory.name, ""), role, (directory,))


def read_human36m(root: Path) -> Iterator[LabelledWalk]:
    for directory in sorted(root.glob("*/act1[45]-*/ca*")):
        person, piece, camera = directory.parts[-3:]
        role = {"act14-01": ENROLLED, "act14-02": PLAIN}.get(piece[:8], "miming a dog walk")
        yield LabelledWalk(Label(person, piece, camera), role, (directory,), fps=10)


def read_sites(data: Path, casia_b_people: str) -> dict[str, list[LabelledWalk]]:
    readers = {
        "CASIA-B": read_casia_b(data / "casia-b", casia_b_people),
        "CASIA-B turning": read_turning_walks(data / "casia-b", casia_b_people),
        "CASIA-A": read_casia_a(data / "casia-a"),
        "CASIA-C": read_casia_c(data / "casia-c"),
        "KTH": read_kth(data / "kth"),
        "Human3.6M": read_human36m(data / "h36m"),
    }
    return {name: walks for name, reader in readers.items() if (walks := list(reader))}

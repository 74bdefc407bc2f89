"""Write the KTH and Human3.6M directories that `benchmarks.accuracy.sites` reads, with the service's own segmenter.

The videos are named as for `benchmarks.accuracy.video`.

python -m benchmarks.accuracy.site_masks DATA [--kth DIRECTORY] [--h36m DIRECTORY]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.accuracy.video import H36M_FPS
from gaitdef.model.passes import Pass
from gaitdef.model.request import ReadRequest
from gaitdef.model.upload import read_passes
from gaitdef.model.video.models import VideoModels

_PIECE_SECONDS, _PIECE_COUNT = 12, 3  # seconds in each piece of a Human3.6M take, and how many are used


def save_masks(walk: Pass, is_selected: np.ndarray, directory: Path) -> None:
    """Save the selected frames that the service would keep, numbered as in the video."""
    for index in sorted(set(np.flatnonzero(is_selected).tolist()) - walk.dropped.keys()):
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(walk.masks[index]).save(directory / f"{walk.detections[index].frame_index:06}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--kth", type=Path)
    parser.add_argument("--h36m", type=Path)
    arguments, models = parser.parse_args(), VideoModels()
    for file in sorted(arguments.kth.glob("person*")) if arguments.kth else ():
        person, _, kind, _ = file.stem.split("_")
        for person_pass in read_passes([("", file.read_bytes())], ReadRequest(purpose="enrol"), models):
            save_masks(
                person_pass,
                np.ones(len(person_pass.masks)),
                arguments.data / f"kth/{person}/{kind}-{person_pass.number}",
            )
    for file in sorted(arguments.h36m.glob("s_*")) if arguments.h36m else ():
        person, action, take, camera = file.stem.split("_")[1::2]
        passes = read_passes(
            [("", file.read_bytes())],
            ReadRequest(purpose="enrol", fps=H36M_FPS, end=_PIECE_SECONDS * _PIECE_COUNT),
            models,
        )
        for piece in range(_PIECE_COUNT):
            longest = max(
                passes, key=lambda person_pass: np.count_nonzero(person_pass.seconds // _PIECE_SECONDS == piece)
            )
            if (
                np.count_nonzero(is_selected := longest.seconds // _PIECE_SECONDS == piece)
                >= H36M_FPS * _PIECE_SECONDS / 2
            ):
                save_masks(
                    longest, is_selected, arguments.data / f"h36m/s{person}/act{action}-{take}-{piece}/ca{camera}"
                )


if __name__ == "__main__":
    main()

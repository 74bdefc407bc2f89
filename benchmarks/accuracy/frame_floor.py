"""False matches and rank-1 as walks get shorter: the measurement behind the minimum frame counts.

python -m benchmarks.accuracy.frame_floor CASIA_B_DIR --subjects 75-99
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gaitdef.gallery.embedding import compute_distance_matrix
from gaitdef.model.embedder import Embedder
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.training.data.degradations import DEGRADATIONS, Masks, enlarge_and_pad, truncate_masks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("casia_b", type=Path, help="aligned walks, as 075/nm-01/090.npy")
    parser.add_argument("--subjects", default="75-99")
    parser.add_argument("--view", default="090")
    parser.add_argument("--frames", type=int, nargs="*", default=[8, 12, 16, 20, 24, 30, 40])
    parser.add_argument("--also", nargs="*", default=[], choices=DEGRADATIONS, metavar="DEGRADATION")
    args = parser.parse_args()
    first, last = map(int, args.subjects.split("-"))
    embedder = Embedder()

    def load_walks(walk: str) -> list[Masks]:
        return [np.load(args.casia_b / f"{person:03}/{walk}/{args.view}.npy") for person in range(first, last + 1)]

    def embed(walks: list[Masks]) -> NDArray[np.float32]:
        return embedder.embed([embedder.prepare(convert_masks_to_walk(masks).clip()) for masks in walks])

    enrolled, probes = embed(load_walks("nm-01")), load_walks("nm-05")
    pairs = np.triu_indices(len(probes), 1)
    threshold = compute_distance_matrix(enrolled, enrolled)[pairs].min()
    print(f"{len(probes)} people. A match is nearer than the nearest two whole walks of strangers, {threshold:.2f}.")
    print(f"{'':22}{'strangers match':>16}{'own walk matches':>18}{'rank-1':>8}")
    cases = {
        "whole": probes,
        **{f"{count} frames": [truncate_masks(m, count) for m in probes] for count in args.frames},
    }
    cases |= {name: [DEGRADATIONS[name](enlarge_and_pad(masks)) for masks in probes] for name in args.also}
    for name, walks in cases.items():
        embeddings = embed(walks)
        to_enrolled = compute_distance_matrix(embeddings, enrolled)
        strangers = (compute_distance_matrix(embeddings, embeddings)[pairs] < threshold).mean()
        own = (to_enrolled.diagonal() < threshold).mean()
        rank_1 = (to_enrolled.argmin(1) == np.arange(len(walks))).mean()
        print(f"{name:22}{strangers:16.1%}{own:18.0%}{rank_1:8.0%}", flush=True)


if __name__ == "__main__":
    main()

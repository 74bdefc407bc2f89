"""Time the model and every interface on short, usual and long walks, beside the published form and any peers.

The walks are synthetic, in 352x240 frames. Another seed gives other people and views. Linux only.

python -m benchmarks.speed [--only model published service] [--peers FILE] [--frames 30 80 800] [--seed 1]
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.speed import interfaces, model_stages
from gaitdef.model import synthetic
from gaitdef.model.embedder import Embedder
from gaitdef.model.silhouette.reading import convert_masks_to_walk

PARTS = ("model", "published", "service")
DEFAULT_FRAMES = 80


def generate_walks(frames: int, seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng([seed, frames])
    people = rng.integers(1000, 1_000_000, 4).tolist()
    return [synthetic.render_walk(person, frames=frames, view=rng.uniform(54, 126)) for person in people]


def run_benchmarks(arguments: argparse.Namespace) -> Iterator[model_stages.Row]:
    walks = {frames: generate_walks(frames, arguments.seed) for frames in arguments.frames}
    clips = {
        frames: [convert_masks_to_walk(masks).clip() for masks in raw_walks] for frames, raw_walks in walks.items()
    }
    embedder = Embedder(arguments.model, arguments.device)
    yield {"what": "setting"} | {key: embedder.describe()[key] for key in ("name", "device", "precision")}
    if "model" in arguments.only:
        for same_length in clips.values():
            yield {"what": "stages"} | model_stages.measure_stages(embedder, same_length, arguments.seconds)
            yield {"what": "batched"} | model_stages.measure_batches(embedder, same_length, arguments.seconds)
    if arguments.peers:
        first_clips = [same_length[0] for same_length in clips.values()]
        for row in model_stages.measure_peer_networks(arguments.peers, first_clips, embedder.device, arguments.seconds):
            yield {"what": "peer"} | row
    if "published" in arguments.only and DEFAULT_FRAMES in clips:
        yield {"what": "published form"} | model_stages.measure_published_network(clips[DEFAULT_FRAMES][0])
    if "service" in arguments.only:
        with tempfile.TemporaryDirectory() as directory:
            yield from interfaces.measure_interfaces(
                Path(directory), walks, arguments.model, arguments.device, arguments.repeats
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", type=Path, help="a Python file that defines NETWORKS")
    parser.add_argument("--model", type=lambda path: Path(path).resolve(), help="default: the shipped one")
    parser.add_argument("--frames", type=int, nargs="+", default=[30, DEFAULT_FRAMES, 800])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2, help="for each timing of the model or a peer")
    parser.add_argument("--repeats", type=int, default=9, help="requests for each timing at 80 frames")
    for line in run_benchmarks(parser.parse_args()):
        print(json.dumps(line), flush=True)

"""Check that a short CPU training run beats the untrained network, resumes after kill -9, and can be served.

It trains a narrow network on CASIA-B 001-020 twice, once with a kill, and scores 075-080.

python -m benchmarks.accuracy.short_training CASIA_B [--iterations 300]
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from gaitdef.model.embedder import Embedder
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.model_file import load_model
from gaitdef.training.data.datasets import read_corpus
from gaitdef.training.evaluation.evaluate import embed_corpus, score_protocol
from gaitdef.training.evaluation.protocols import PROTOCOLS
from harness.live import GAITDEF, Server, serialize_array

SETTINGS = (
    "batch={people=4, walks=4, frames=18}",
    "network={silhouette.widths=[16, 16, 32, 32], deformation.widths=[8, 8], dim=16}",
    "registration={points=60, sigmas=[2], steps=2}",
    "variants.count=1",
    "optimiser={warm_up=20, rate=4e-3}",
)


def main(dataset: Path, iterations: int, output_directory: Path) -> None:
    command = [*GAITDEF, "train", str(dataset), "--recipe=swift", "--people=001-020", "--calibrate-on=021-024"]
    command += ["--device=cpu", "--json", f"--iterations={iterations}", *(f"--set={setting}" for setting in SETTINGS)]
    with subprocess.Popen([*command, f"--out={output_directory}/killed"]) as process:
        while process.poll() is None and not (output_directory / "killed/checkpoint.pt").exists():
            time.sleep(1)
        process.kill()
    print("killed after iteration", torch.load(output_directory / "killed/checkpoint.pt")["iteration"])
    for name in ("killed", "whole"):
        run = json.loads(subprocess.check_output([*command, f"--out={output_directory}/{name}"]))
        print(name, run["losses"], run["seconds"], "s", flush=True)

    net, info = load_model(Path(run["model"]))
    torch.manual_seed(0)  # the recipe's seed, so these are the weights that it started from
    untrained, unseen = GaitDef(info.network), read_corpus(dataset, "075-080")
    for name, network in (("untrained", untrained), ("trained", net)):
        result = score_protocol(
            unseen.labels, embed_corpus(Embedder((network, info), "cpu"), unseen), PROTOCOLS["casia-b"]
        )
        print(name, {case: round(figures["rank1"], 1) for case, figures in result["cases"].items()}, flush=True)

    walks = dict(zip(unseen.labels, map(serialize_array, unseen.walks), strict=True))
    with Server(output_directory / "data", model=run["model"]) as server:
        for person in unseen.people:
            server.http.post(f"/galleries/default/subjects/{person}/walks", content=walks[person, "nm-01", "090"])
        replies = [server.http.post("/identify", content=walks[person, "nm-05", "090"]) for person in unseen.people]
        print("served", [reply.raise_for_status().json()["candidates"][0]["subject"] for reply in replies])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("casia_b", type=Path)
    parser.add_argument("--iterations", type=int, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as output_directory:
        main(arguments.casia_b, arguments.iterations, Path(output_directory))

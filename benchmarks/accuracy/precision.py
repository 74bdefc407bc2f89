"""What float16 and bfloat16 cost in rank-1, on any CPU.

The served network runs in each type. Where the CPU lacks the type, convolutions alone are widened to float32 and
rounded back, which is how hardware for these types computes them.

python -m benchmarks.accuracy.precision CASIA_B [--people 075-124] [--types float16 bfloat16]
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from gaitdef.gallery.embedding import compute_distances
from gaitdef.model.embedder import Embedder
from gaitdef.model.runtime.runner import select_fastest_dtype
from gaitdef.training.data.corpus import Corpus
from gaitdef.training.data.datasets import read_corpus
from gaitdef.training.evaluation.evaluate import embed_corpus, score_protocol
from gaitdef.training.evaluation.protocols import PROTOCOLS


class WideSums(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.conv2d, torch.conv3d):
            wide = [argument.float() if torch.is_tensor(argument) else argument for argument in args]
            return function(*wide, **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


def embed_in_dtype(dtype: torch.dtype, model: Path | None, corpus: Corpus) -> np.ndarray:
    with patch("gaitdef.model.embedder.select_fastest_dtype", return_value=dtype):
        embedder = Embedder(model, "cpu")
    with nullcontext() if dtype == select_fastest_dtype(embedder.device) else WideSums():
        return embed_corpus(embedder, corpus, str(dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("casia_b", type=Path)
    parser.add_argument("--people", default="075-124")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--types", nargs="+", default=["float16", "bfloat16"])
    arguments = parser.parse_args()
    corpus = read_corpus(arguments.casia_b, arguments.people)
    exact = embed_in_dtype(torch.float32, arguments.model, corpus)
    print("| Type | NM | BG | CL | Mean | Distance from float32: median | Largest |")
    for name in ("float32", *arguments.types):
        embeddings = exact if name == "float32" else embed_in_dtype(getattr(torch, name), arguments.model, corpus)
        scored = score_protocol(corpus.labels, embeddings, PROTOCOLS["casia-b"])
        distances = np.concatenate(
            [compute_distances(actual, expected[None]) for actual, expected in zip(embeddings, exact, strict=True)]
        )
        ranks = [f"{rank:.2f}" for rank in (*(case["rank1"] for case in scored["cases"].values()), scored["mean"])]
        print(f"| {name} | {' | '.join(ranks)} | {np.median(distances):.4f} | {distances.max():.4f} |", flush=True)


if __name__ == "__main__":
    main()

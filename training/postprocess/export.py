"""Write the network as ONNX, and check it against PyTorch."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from gaitdef.model.errors import ModelError
from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.model.network.model_file import load_model

TOLERANCE = 1e-3  # relative to the embedding's norm
CHECKED_FRAMES = (7, 30, 32, 61)  # these cover every remainder of the length modulo the stem's stride


def _make_inputs(frames: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(frames)
    masks = torch.rand(1, frames, HEIGHT, WIDTH, 1, generator=generator).round()
    return masks, torch.randn(1, frames - 1, HEIGHT, WIDTH, 2, generator=generator) * masks[:, 1:]


@torch.no_grad()
def export_onnx(model: Path | None, out: Path) -> float:
    """Export the network and return the largest relative error. A file that fails the check is not kept."""
    net, info = load_model(model)
    cases = [(inputs, net(*inputs).numpy()) for inputs in map(_make_inputs, CHECKED_FRAMES)]
    net.fold()
    program = torch.onnx.export(
        net,
        _make_inputs(40),
        input_names=["masks", "field"],
        output_names=["embedding"],
        dynamic_shapes=({1: "frames"}, {1: "pairs"}),
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props["gaitdef"] = info.model_dump_json()
    for node in program.model.graph:
        node.metadata_props.clear()  # these hold stack traces, which reveal this machine's paths
    with tempfile.TemporaryDirectory(dir=out.parent) as directory:
        temporary_path = Path(directory) / "model.onnx"
        program.save(temporary_path, external_data=False)
        session = onnxruntime.InferenceSession(temporary_path, providers=["CPUExecutionProvider"])
        errors = []
        for (masks, field), expected in cases:
            (actual,) = session.run(None, {"masks": masks.numpy(), "field": field.numpy()})
            errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        if not (max_error := float(np.max(errors))) <= TOLERANCE:
            raise ModelError(f"ONNX Runtime differs from PyTorch by {max_error:.1e}, so nothing was written.")
        temporary_path.replace(out)
    return max_error

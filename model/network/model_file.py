"""Model files: safetensors whose header says what the weights mean and where they come from."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from gaitdef.model.config import Config
from gaitdef.model.errors import ModelError
from gaitdef.model.features.registration import Schedule
from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.presets import NetworkConfig
from gaitdef.model.silhouette.walk import PREPROCESSING

_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
# These names stand for the packaged models wherever a model file is asked for.
PACKAGED_MODELS = {
    "shipped": _WEIGHTS_DIRECTORY / "gaitdef.safetensors",
    "open": _WEIGHTS_DIRECTORY / "open.safetensors",
}


class Preprocessing(Config):
    """What the weights expect of a walk."""

    size: tuple[int, int] = (HEIGHT, WIDTH)
    alignment: Literal["height-and-mass"] = "height-and-mass"
    threshold: float = 0.5
    fps: float = 25.0
    face_left: bool = False


class Provenance(Config):
    data: str
    terms: str
    people: tuple[str, ...]  # the training subjects, so that evaluation can refuse to test on them
    iterations: NonNegativeInt
    recipe: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults


class ModelInfo(Config):
    format: Literal[1] = 1
    name: str
    preset: str
    network: NetworkConfig
    preprocessing: Preprocessing = Preprocessing()
    registration: Schedule
    training: Provenance
    calibration: dict[str, Any] = {}  # noqa: RUF012 - read by gallery/, which this package cannot import


def save_model(path: Path, net: GaitDef, info: ModelInfo) -> None:
    """Write a model file atomically. Tensors that float16 represents exactly are stored as float16, to save space."""
    tensors = {}
    for name, tensor in net.state_dict().items():
        halves = tensor.is_floating_point() and torch.equal(tensor.half().float(), tensor)
        tensors[name] = (tensor.half() if halves else tensor).cpu().contiguous()
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(save(tensors, {"gaitdef": info.model_dump_json()}))
    partial.replace(path)


def load_model(path: Path | None = None) -> tuple[GaitDef, ModelInfo]:
    """The network of a model file, in float32 on the CPU. `path` may be a key of `PACKAGED_MODELS`."""
    path = PACKAGED_MODELS.get(str(path or "shipped")) or path
    assert path
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("gaitdef")
            if header is None:
                raise ModelError(f"{path} holds weights but no gaitdef header. Use a file made by `gaitdef train`.")
            info = ModelInfo.model_validate_json(header)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        net = GaitDef(info.network)
        net.load_state_dict(tensors)
    except (OSError, SafetensorError, ValidationError, RuntimeError) as error:
        raise ModelError(f"{path} cannot be read as a gaitdef model file: {error}") from error
    if info.preprocessing != Preprocessing(face_left=info.preprocessing.face_left):
        raise ModelError(f"{path} expects walks prepared as {info.preprocessing}, which this release cannot do.")
    if not info.training.iterations:
        raise ModelError(f"{path} holds untrained weights. Train them with `gaitdef train`, or use the shipped model.")
    if not all(tensor.isfinite().all() for tensor in net.state_dict().values()):
        raise ModelError(f"{path} holds weights that are not finite. Restore the file or train it again.")
    return net.eval(), info


def compute_fingerprint(net: GaitDef, info: ModelInfo, preprocessing: int = PREPROCESSING) -> str:
    """A hash that is equal for models whose embeddings can be compared. It ignores names and calibration."""
    meaning = info.model_dump(mode="json", include={"network", "preprocessing", "registration"}, exclude_defaults=True)
    digest = hashlib.sha256(json.dumps([preprocessing, meaning], sort_keys=True).encode())
    for name, tensor in sorted(net.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]

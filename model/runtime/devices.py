"""Choose the device to run on, and say why a GPU cannot be used."""

import logging
import os
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch

from gaitdef.model.errors import ModelError

log = logging.getLogger("gaitdef")


def choose_device(name: str) -> torch.device:
    """`auto` falls back to the CPU, and logs why if there seems to be a GPU. Asking for an unusable GPU is an error."""
    if name == "cpu":
        return torch.device(name)
    device_type, _, index = ("cuda" if name == "auto" else name).partition(":")
    if device_type != "cuda" or not (index or "0").isdecimal():
        raise ModelError(f"The device {name!r} is not known. Use auto, cpu, cuda or cuda:N.")
    if (error_message := diagnose_gpu(int(index or 0))) is None:
        return torch.device("cuda", int(index or 0))
    if name != "auto":
        raise ModelError(f"The device {name!r} cannot be used. {error_message} Or set GAITDEF_DEVICE=cpu.")
    if has_nvidia_card():
        log.warning("Using the CPU, because the GPU cannot be used. %s", error_message)
    return torch.device("cpu")


def has_nvidia_card() -> bool:
    return Path("/dev/nvidiactl").exists()


def diagnose_gpu(index: int) -> str | None:
    """Why GPU `index` cannot run the model, with the remedy. None if it can."""
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is not a CUDA build. Install one."
    with warnings.catch_warnings(action="ignore"):  # the warnings duplicate the messages below
        # The count comes from the driver's own tools, which list a card even if the driver is too old for CUDA.
        if not torch.cuda.is_available() or index >= torch.cuda.device_count():
            return (
                f"PyTorch cannot start GPU {index}. Check that there is such a card, that a container has been given "
                f"it, and that its NVIDIA driver supports CUDA {torch.version.cuda.partition('.')[0]}."
            )
        major, minor = torch.cuda.get_device_capability(index)
    minimum = min(int(arch.partition("_")[2].rstrip("af")) for arch in torch.cuda.get_arch_list())
    if 10 * major + minor < minimum:
        return (
            f"The {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and this PyTorch needs "
            f"{minimum / 10}. Use a newer card."
        )
    # Triton, which runs the registration kernel, compiles a small C module as it starts.
    if not any(map(shutil.which, filter(None, (os.environ.get("CC"), "gcc", "clang")))):
        return "There is no C compiler. Install gcc."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h is missing. Install this Python's development headers."
    return None


def get_device_name(device: torch.device) -> str:
    return f"{device}, {torch.cuda.get_device_name(device)}" if device.type == "cuda" else "the CPU"

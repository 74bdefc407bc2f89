"""A CUDA graph cannot record a pass that reads a value, or that uses a tensor on the host.

Meta tensors have no values, so both errors are detected with no GPU. This says nothing of CUDA's own kernels.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.model_file import load_model
from gaitdef.model.runtime.packing import allocate_timeline
from gaitdef.model.runtime.runner import CudaRuntime, Runtime
from gaitdef.training.data.corpus import Corpus, Label, TrainingData
from gaitdef.training.fit.augment import augment_batch
from gaitdef.training.fit.losses import Objective
from gaitdef.training.fit.sampler import Frames, Sampler, load_frames
from gaitdef.training.recipe import load_recipe

META = torch.device("meta")


@pytest.fixture(autouse=True)
def _no_autocast(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it does not know the meta device


class ForbidHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), f"{operation} uses a tensor on the host"
        return result


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda x: x[torch.tensor([0])], "on the host"), (lambda x: bool(x.any()), "cannot be called on meta")],
)
def test_host_tensors_and_value_reads_are_detected(fault, message):
    with pytest.raises((AssertionError, RuntimeError), match=message), ForbidHostTensors():
        fault(torch.ones(3, device=META))


def test_the_shipped_models_pass_stays_on_its_device(monkeypatch):
    monkeypatch.setattr(Runtime, "reduce", CudaRuntime.reduce)
    monkeypatch.setattr(Runtime, "powers", staticmethod(CudaRuntime.powers))
    monkeypatch.setattr(
        "gaitdef.model.runtime.runner.compute_displacements", lambda source, *_: source.float()
    )  # Triton needs a GPU
    net, info = load_model()
    runtime = Runtime(net, info.registration, META, torch.float16)
    timeline = [torch.from_numpy(array).to(META) for array in allocate_timeline(32, 2, info.registration.points)]
    with ForbidHostTensors():
        pooled = runtime.forward(*timeline)
        embeddings = net.head([stream.rows(x) for stream, x in zip(net.streams, pooled, strict=True)])
    assert (embeddings.shape, embeddings.dtype) == ((2, *net.shape), torch.float32)


@pytest.mark.parametrize("name", ["swift", "profile"])
def test_a_training_pass_stays_on_its_device(name, monkeypatch):
    recipe = load_recipe(name, ["batch={people=4, synthetic=2, shared=0.5}", "synthetic={groups=1, people=2}"])
    corpus = Corpus([Label(person, "nm", "090") for person in "ab"], [np.ones((8, 64, 44), np.uint8)] * 2)
    data = TrainingData(corpus, corpus, corpus)
    frames = Frames(*(tensor.to(META) for tensor in load_frames(data, recipe, torch.device("cpu"))))
    monkeypatch.setattr("gaitdef.training.fit.sampler.load_frames", lambda *_: frames)
    sampler = Sampler(data, recipe, META)
    objective = Objective(GaitDef(recipe.network), sampler.class_count, recipe.batch.walks, recipe.loss).to(META)
    with ForbidHostTensors():
        draw = sampler.draw_batch()
        objective(*augment_batch(draw, recipe), draw.classes).sum().backward()
    assert objective.net.parts.grad.is_meta

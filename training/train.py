"""From a corpus to a model file."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gaitdef.model.embedder import Embedder
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.model_file import (
    ModelInfo,
    Preprocessing,
    Provenance,
    compute_fingerprint,
    load_model,
    save_model,
)
from gaitdef.model.runtime.devices import choose_device
from gaitdef.model.runtime.runner import keep_freed_memory
from gaitdef.training.calibration.calibrate import calibrate_model
from gaitdef.training.data.corpus import Corpus, DataError, TrainingData
from gaitdef.training.fit.loop import Loop
from gaitdef.training.fit.sampler import Sampler, weigh_walks
from gaitdef.training.fit.trainer import Trainer
from gaitdef.training.postprocess.finish import postprocess_network
from gaitdef.training.postprocess.join import build_joined_config
from gaitdef.training.postprocess.shrink import build_shrunk_config
from gaitdef.training.recipe import Recipe, Synthetic
from gaitdef.training.simulation.corpora import Simulator

SYNTHETIC_TERMS = "No recorded person and no outside data went into these weights, so anyone may use them."
CALIBRATION_PEOPLE = Synthetic(groups=6, people=12, cameras=4)  # for a model that has seen no real person
_CLIP_MARGIN = 1.2  # a simulated clip's length over a batch's, for a random start and a variant's pace
_WHOLE_WALK_FRAMES = 52  # two strides, for post-processing and calibration


@contextmanager
def enter_process_device(name: str) -> Iterator[torch.device]:
    """Yield this process's device. Under torchrun, also join the process group for the length of the block."""
    device = choose_device(name)
    launched = dist.is_torchelastic_launched()
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if launched else device
        torch.cuda.set_device(device)
    if launched:
        dist.init_process_group()
    try:
        yield device
    finally:
        if launched:
            dist.destroy_process_group()


class Start(NamedTuple):
    net: GaitDef  # the network to train
    base: GaitDef | None  # the model that it will be joined to, if any
    tuned: str  # the fingerprint of the model being fine-tuned, or empty
    recipe: Recipe
    origin: Provenance


def choose_starting_point(recipe: Recipe, origin: Provenance, model: Path | None) -> Start:
    """Choose the network to train: a new one, or `model` to fine-tune, which keeps its own architecture.

    Whether `model` is fine-tuned or joined, the result inherits its terms of use and its list of training people.
    """
    torch.manual_seed(recipe.seed)
    if model is None:
        return Start(GaitDef(recipe.network), None, "", recipe, origin)
    net, info = load_model(model)
    inherited = info.training
    # `SYNTHETIC_TERMS` describes all of the weights, so it holds only if it also holds for `model`.
    own_terms = [] if origin.terms == SYNTHETIC_TERMS else [origin.terms]
    origin = Provenance(
        data=", from a model trained on ".join(dict.fromkeys([origin.data, inherited.data])),
        terms=" The model it started from: ".join(dict.fromkeys([*own_terms, inherited.terms])),
        people=tuple(sorted({*origin.people, *inherited.people})),
        iterations=inherited.iterations,
    )
    kept = {"preset": info.preset, "registration": info.registration}
    recipe = recipe.model_copy(update=kept | {"face_left": recipe.face_left or info.preprocessing.face_left})
    if recipe.join:
        build_joined_config(net.config, recipe.network)  # raises now, before training, if the two cannot be joined
        torch.manual_seed(recipe.seed)  # seed again, since loading the model used random numbers
        return Start(GaitDef(recipe.network), net, "", recipe, origin)
    return Start(net, None, compute_fingerprint(net, info), recipe.model_copy(update={"network": info.network}), origin)


def simulate_data(corpus: Corpus, recipe: Recipe, device: torch.device) -> TrainingData:
    """Add the simulated copies and the synthetic people that `recipe` asks for to the real walks of `corpus`."""
    simulator = Simulator(recipe.cameras, round(_CLIP_MARGIN * recipe.batch.frames), (recipe.seed,), device)
    camera_count = round(recipe.cameras.copies * len(corpus.labels) / max(len(corpus.people), 1))
    copies = simulator.film_real(corpus, weigh_walks(corpus, recipe.batch), camera_count)
    return TrainingData(corpus, copies, simulator.film_synthetic(recipe.synthetic))


def take_steps(
    net: GaitDef, data: TrainingData, recipe: Recipe, run_directory: Path, started_from: str, device: torch.device
) -> dict[str, Any]:
    walks = [(label, len(walk)) for label, walk in zip(data.real.labels, data.real.walks, strict=True)]
    run = hashlib.sha256(repr((recipe.model_dump_json(), started_from, walks)).encode()).hexdigest()
    loop = Loop(Trainer(net, Sampler(data, recipe, device)), run_directory, run)
    loop.run_steps()
    return {"iterations": loop.iteration, "seconds": round(loop.seconds, 1), "losses": loop.losses}


def train_model(
    corpus: Corpus,
    held_out: Corpus | None,
    recipe: Recipe,
    run_directory: Path,
    *,
    data: str,
    terms: str,
    start: Path | None = None,
    device_name: str = "auto",
) -> dict[str, Any] | None:
    """Train on `corpus`, calibrate on `held_out`, and write model.safetensors.

    With no `held_out`, it calibrates on new synthetic people. Returns a summary of the run. Under torchrun, every
    process but the first returns None.
    """
    origin = Provenance(data=data, terms=terms, people=tuple(corpus.people), iterations=0)
    net, base, started_from, recipe, origin = choose_starting_point(recipe, origin, start)
    if not (started_from or recipe.iterations or recipe.minutes):
        raise DataError("With no iterations there is nothing to serve. Give some, or a model to fine-tune with --from.")
    if recipe.shrink:  # check the cuts now, before training
        build_shrunk_config(build_joined_config(base.config, recipe.network) if base else recipe.network, recipe.shrink)
    run_directory.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    with enter_process_device(device_name) as device, torch.backends.cudnn.flags(enabled=True, benchmark=True):
        is_first_process = not (dist.is_initialized() and dist.get_rank())
        training_data = simulate_data(corpus, recipe, device)
        steps: dict[str, Any] = {"iterations": 0, "seconds": 0.0, "losses": {}}
        if recipe.iterations or recipe.minutes:
            steps = take_steps(net, training_data, recipe, run_directory, started_from, device)
    if not is_first_process:
        return None

    progress = {"iterations": origin.iterations + steps["iterations"], "recipe": recipe.model_dump(mode="json")}
    info = ModelInfo(
        name=run_directory.resolve().name,
        preset=recipe.preset,
        network=recipe.network,
        preprocessing=Preprocessing(face_left=recipe.face_left),
        registration=recipe.registration,
        training=origin.model_copy(update=progress),
    )
    simulator = Simulator(recipe.cameras, _WHOLE_WALK_FRAMES, (recipe.seed, 1), device)
    net = postprocess_network(
        net.cpu(), base, training_data, recipe, simulator, lambda model: Embedder((model, info), str(device))
    )
    path, info = run_directory / "model.safetensors", info.model_copy(update={"network": net.config})
    save_model(path, net, info)  # save first, so that a failed calibration does not lose the weights
    held_out = held_out or replace(simulator, seed=(recipe.seed, 2)).film_synthetic(CALIBRATION_PEOPLE, take_count=2)
    calibration = calibrate_model(Embedder(path, str(device)), held_out)
    save_model(path, net, info.model_copy(update={"calibration": calibration}))
    return {
        "model": str(path),
        **steps,
        "people": len(corpus.people),
        "walks": len(corpus.walks),
        "calibrated_on": held_out.people,
        "skipped": corpus.skipped,
    }

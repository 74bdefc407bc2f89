"""Train, evaluate and export, on a few synthetic walkers and a narrow network."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.cli.output import CommandError
from gaitdef.model import synthetic
from gaitdef.model.embedder import Embedder
from gaitdef.model.network.model_file import Provenance, load_model
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.training.data.corpus import DataError
from gaitdef.training.fit import loop
from gaitdef.training.fit.trainer import Trainer
from gaitdef.training.postprocess import whiten
from gaitdef.training.recipe import Synthetic, load_recipe
from gaitdef.training.train import SYNTHETIC_TERMS, choose_starting_point

CONDITIONS = "--set=conditions={directions=2, damaged=1, cameras=5}"
SMALL = [
    "--recipe=swift",
    "--device=cpu",
    "--set=batch={people=2, walks=2, frames=9}",
    "--set=network={dim=8, silhouette.widths=[8, 8, 8, 8], deformation.widths=[8, 8]}",
    "--set=registration={points=50, sigmas=[2], steps=1}",
    "--set=optimiser.warm_up=1",
    CONDITIONS,
    "--set=nuisance={directions=3, damaged=0}",
]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("walkers")
    for person, take in np.ndindex(8, 2):
        (root / f"p{person}").mkdir(exist_ok=True)
        np.save(
            root / f"p{person}/{take}.npy",
            convert_masks_to_walk(synthetic.render_walk(person, frames=36, take=take)).masks,
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(whiten, "DEGRADATION_KINDS", ("thickened 6%", "12.5 fps"))
        patch.setattr("gaitdef.training.postprocess.conditions._SYNTHETIC_GROUP", Synthetic(people=2, cameras=3))
        yield root


def gaitdef(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def run(dataset, tmp_path_factory):
    return gaitdef("train", dataset, *SMALL, "--iterations=6", "--out", tmp_path_factory.mktemp("run"))


def test_training_gives_a_calibrated_model_that_serves(run, start_service):
    assert (run["iterations"], run["people"], run["calibrated_on"]) == (6, 4, ["p1", "p3", "p5", "p7"])
    embedder = Embedder(run["model"], "cpu")
    assert embedder.info.training.people == ("p0", "p2", "p4", "p6")
    api = start_service(embedder)
    assert api.enrol("ada", 1).status_code == 201
    (candidate,) = api.identify(1, take=1).json()["candidates"]
    assert candidate["subject"] == "ada" and 0 <= candidate["false_match_probability"] <= 1


def test_an_interrupted_run_resumes_to_the_same_model(run, dataset, tmp_path, monkeypatch):
    command, step = ("train", dataset, *SMALL, "--iterations=6", "--out", tmp_path), Trainer.take_step
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "take_step", lambda self, rate: step(self, rate) if self.steps < 4 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gaitdef(*command)
    resumed = gaitdef(*command)  # it would fail again if it took more than four steps
    assert resumed["losses"] == run["losses"]
    torch.testing.assert_close(*(load_model(result["model"])[0].state_dict() for result in (resumed, run)))
    assert list(tmp_path.glob("events.out.tfevents.*"))
    with pytest.raises(DataError, match="another recipe"):
        gaitdef(*command, "--set=loss.margin=0.3")


def test_a_loss_that_is_not_a_number_stops_the_run(dataset, tmp_path):
    with pytest.raises(DataError, match="not a number"):
        gaitdef("train", dataset, *SMALL, "--set=optimiser.rate=1e30", "--iterations=20", "--out", tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_fine_tuning_by_the_clock_keeps_the_design_and_the_terms(run, dataset, tmp_path):
    settings = "--set=batch={people=2, walks=2, frames=9}", "--minutes=0.005", "--device=cpu", "--terms=Ours."
    tuned = gaitdef("train", dataset, "--from", run["model"], *settings, *SMALL[-2:], "--out", tmp_path)
    (before, origin), (after, info) = load_model(run["model"]), load_model(tuned["model"])
    assert tuned["seconds"] >= 0.3
    assert (info.network, info.training.iterations) == (origin.network, 6 + tuned["iterations"])
    assert "Ours." in info.training.terms and origin.training.terms in info.training.terms
    assert 0 < (after.silhouette.stem.conv.weight - before.silhouette.stem.conv.weight).abs().max() < 0.01


def test_no_iterations_refits_only_the_nuisances_of_a_trained_model(run, dataset, tmp_path):
    command = "train", dataset, "--iterations=0", "--set=whiten=0", CONDITIONS, "--device=cpu", "--out", tmp_path
    with pytest.raises(DataError, match="--from"):
        gaitdef(*command)
    refitted = gaitdef(*command, "--from", run["model"])
    (before, _), (after, info) = load_model(run["model"]), load_model(refitted["model"])
    torch.testing.assert_close(after.copy().state_dict(), before.copy().state_dict(), atol=0, rtol=0)
    assert (len(before.nuisances), len(after.nuisances), info.training.iterations) == (3, 128, 6)
    assert info.calibration["model"] == Embedder(refitted["model"], "cpu").fingerprint


def test_a_profile_stream_is_joined_to_a_model_that_then_serves_and_exports(run, dataset, tmp_path, start_service):
    settings = (
        "--recipe=profile",
        "--set=network.profile.widths=[8, 8, 8, 8]",
        "--iterations=3",
        *SMALL[1:3],
        *SMALL[-2:],
    )
    joined = gaitdef("train", dataset, "--from", run["model"], *settings, "--out", tmp_path / "run")
    (before, origin), (after, info) = load_model(run["model"]), load_model(joined["model"])
    assert list(info.network.streams) == ["silhouette", "deformation", "profile"]
    assert (info.registration, info.training.iterations) == (origin.registration, 9)
    torch.testing.assert_close(after.deformation.state_dict(), before.deformation.state_dict(), atol=0, rtol=0)
    api = start_service(Embedder(joined["model"], "cpu"))
    assert api.enrol("ada", 1).status_code == 201
    assert api.identify(1, take=1).json()["candidates"][0]["subject"] == "ada"
    assert api.get("/model").json()["embedding"] == {"strips": 65, "dim": 8}
    assert gaitdef("export", tmp_path / "net.onnx", "--model", joined["model"])["error"] < 1e-3
    with pytest.raises(DataError, match="already"):
        gaitdef("train", dataset, "--from", joined["model"], *settings, "--out", tmp_path / "again")
    assert not (tmp_path / "again").exists()
    tuned = gaitdef("train", dataset, "--from", joined["model"], *settings[2:], "--out", tmp_path / "tuned")
    moved = load_model(tuned["model"])[0].profile.stem.unit.main.weight - after.profile.stem.unit.main.weight
    assert 0 < moved.abs().max() < 0.01


def test_a_shrunk_model_imitates_its_source_and_serves(run, dataset, tmp_path, start_service, monkeypatch):
    monkeypatch.setattr("gaitdef.training.postprocess.shrink._DEGRADED_SHARE", 0)  # there are only eight walks
    widths = "--set=shrink.silhouette.widths=[4, 6, 6, 6]"
    command = (
        "train",
        dataset,
        "--recipe=shrink",
        "--set=cameras.copies=0",
        CONDITIONS,
        "--device=cpu",
        "--from",
        run["model"],
    )
    with pytest.raises(DataError, match="none larger"):
        gaitdef(*command, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    shrunk = gaitdef(*command, widths, "--out", tmp_path / "run")
    torch.testing.assert_close(*(load_model(result["model"])[0].nuisances for result in (run, shrunk)))
    before, after = (Embedder(result["model"], "cpu") for result in (run, shrunk))
    assert (after.info.network.silhouette.widths, after.info.training.iterations) == ((4, 6, 6, 6), 6)
    walks = [after.prepare(convert_masks_to_walk(np.load(dataset / f"p{n}/0.npy")).clip()) for n in (0, 2)]
    old, new = before.embed(walks), after.embed(walks)
    assert np.linalg.norm(new - old) < 0.3 * np.linalg.norm(old - old[::-1])
    api = start_service(after)
    assert api.enrol("ada", 1).status_code == 201
    assert api.identify(1, take=1).json()["candidates"][0]["subject"] == "ada"


def test_conditions_leave_embeddings_unchanged_and_replace_the_perturbed_copies(run, dataset, tmp_path):
    command = "train", dataset, "--recipe=conditions", CONDITIONS, "--set=conditions.directions=4", "--device=cpu"
    refitted = gaitdef(*command, "--from", run["model"], "--out", tmp_path)
    before, after = (Embedder(result["model"], "cpu") for result in (run, refitted))
    walk = after.prepare(convert_masks_to_walk(np.load(dataset / "p1/0.npy")).clip())
    np.testing.assert_array_equal(after.embed([walk]), before.embed([walk]))
    assert (after.info.network.conditions, after.perturb_walk(walk)) == (4, [])
    assert 0 < after.measure([walk]).residuals[0] < before.measure([walk]).residuals[0] < 1


def test_the_open_recipe_needs_no_data_and_refuses_any(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("gaitdef.training.train.CALIBRATION_PEOPLE", Synthetic(groups=1, people=5, cameras=2))
    batch = "--set=batch={people=2, synthetic=2, walks=2, frames=9}", "--set=synthetic={groups=1, people=3, cameras=2}"
    command = "train", "--recipe=open", *batch, *SMALL[-2:], "--set=network.dim=8", "--iterations=2", "--device=cpu"
    with pytest.raises(CommandError, match="DATASET"):
        gaitdef(*command, dataset)
    info = load_model(gaitdef(*command, "--out", tmp_path)["model"])[1]
    assert (info.training.data, info.training.people, info.calibration["people"]) == ("Synthetic walkers", (), 5)


@pytest.mark.parametrize("model", ["shipped", "open"])
def test_fine_tuning_on_synthetic_walkers_keeps_the_starting_models_terms(model):
    origin = Provenance(data="Synthetic walkers", terms=SYNTHETIC_TERMS, people=(), iterations=0)
    start = choose_starting_point(load_recipe("open"), origin, Path(model))
    assert start.origin.terms == load_model(Path(model))[1].training.terms


def test_the_open_model_is_chosen_by_name_and_has_seen_no_real_person():
    embedder = Embedder(Path("open"), "cpu")
    assert (embedder.info.training.data, embedder.info.training.people) == ("Synthetic walkers", ())
    assert embedder.calibration["model"] == embedder.fingerprint


def test_two_processes_train_one_model(run, dataset, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command = ["-m", "gaitdef.cli", "train", dataset, *SMALL, "--iterations=6", "--out", tmp_path, "--json"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *launcher, "--rdzv-endpoint=127.0.0.1:0", *command], env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    together = json.loads(done.stdout)  # one document: only the first process reports
    assert together["iterations"] == 6 and together["losses"] != run["losses"]
    assert load_model(together["model"])[1].calibration


def test_evaluation_refuses_training_people_and_scores_the_others(run, dataset, tmp_path):
    command = "evaluate", dataset, "--model", run["model"], "--device=cpu"
    with pytest.raises(DataError, match="trained on 4 of these people"):
        gaitdef(*command)
    result = gaitdef(*command, "--people=p1,p3,p5", "--plot", tmp_path / "curves.png")
    assert (result["people"], result["cases"]["all"]["probes"], result["cases"]["all"]["rank"]["3"]) == (3, 3, 100)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "Rank-5" in CliRunner().invoke(app, [*map(str, command), "--other-people"]).stdout


def test_the_exported_network_takes_any_number_of_frames(run, tmp_path):
    assert gaitdef("export", tmp_path / "net.onnx", "--model", run["model"])["error"] < 1e-3
    inputs = {"masks": torch.rand(1, 53, 64, 44, 1).round(), "field": torch.randn(1, 52, 64, 44, 2)}
    (found,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {k: v.numpy() for k, v in inputs.items()})
    np.testing.assert_allclose(found, load_model(run["model"])[0](**inputs).detach(), atol=1e-3)

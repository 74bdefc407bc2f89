"""Calibration on made-up embeddings, where the truth is known, and from the command line on synthetic walkers."""

import json
import sys

import numpy as np
import pytest
import torch

from gaitdef.cli.main import main
from gaitdef.gallery.scoring.calibration import read_calibration
from gaitdef.gallery.scoring.decision import DEFAULT_TARGET
from gaitdef.model.embedder import Embedder
from gaitdef.model.network.model_file import load_model, save_model
from gaitdef.training.calibration.calibrate import fit_calibration
from gaitdef.training.calibration.trials import Sample, Trials
from gaitdef.training.data.corpus import DataError, Label
from harness.live import generate_walk_npy, write_small_model

SHAPE = (2, 24)


def generate_samples(seed, people, walks_each, spread=1.0, impostor_scale=1.0):
    """A smaller `spread` is a site where everyone looks more alike, and `impostor_scale` is proportional to it."""
    random = np.random.default_rng(seed)
    centres = random.standard_normal((people, *SHAPE)).repeat(walks_each, 0)
    embeddings = np.float32(spread * (centres + 0.4 * random.standard_normal(centres.shape)))
    return [
        Sample(Label(f"p{index // walks_each}", str(index), ""), row, 1, impostor_scale)
        for index, row in enumerate(embeddings)
    ]


def fit_halves(samples):
    return fit_calibration(samples[::2], samples[1::2], "model")


def measure_rates(calibration, people, **site):
    """The shares of strangers named, and of enrolled people named correctly, over several galleries."""
    samples = generate_samples(1, 400, 3, **site)
    trials = Trials(samples[::3], samples)
    strangers, known = [], []
    for start in range(0, 8 * people, people):
        gallery = [index for index in range(3 * start, 3 * (start + people)) if index % 3]
        for row, trial in enumerate(trials.run_searches(strangers=False, gallery=gallery)):
            name = trial.find_named_person(calibration, DEFAULT_TARGET)
            if start <= row < start + people:
                known.append(name == trial.person)
            else:
                strangers.append(name is not None)
    return np.mean(strangers), np.mean(known)


@pytest.mark.parametrize(("fitted_on", "gallery"), [(25, 1), (25, 50), (4, 50)])
def test_the_target_holds_for_other_people(fitted_on, gallery):
    strangers, known = measure_rates(fit_halves(generate_samples(0, fitted_on, 8)), gallery)
    assert strangers <= DEFAULT_TARGET
    assert known > 0.85


@pytest.mark.parametrize("gallery", [1, 3, 50])
def test_the_target_holds_at_a_site_where_everyone_is_nearer(gallery):
    strangers, known = measure_rates(fit_halves(generate_samples(0, 25, 8)), gallery, spread=0.7, impostor_scale=0.7)
    assert strangers <= DEFAULT_TARGET
    assert known > 0.85


def test_a_cohort_keeps_strangers_near_the_target_even_if_the_impostor_scale_misses_that():
    calibration = fit_halves(generate_samples(0, 25, 8))
    assert (
        measure_rates(calibration, 50, spread=0.7)[0]
        <= 2 * DEFAULT_TARGET
        < 0.2
        < measure_rates(calibration, 1, spread=0.7)[0]
    )


def test_a_model_that_embeds_everyone_alike_is_refused():
    with pytest.raises(DataError, match="same embedding"):
        fit_halves(generate_samples(0, 5, 2, spread=0))


@pytest.fixture
def gaitdef(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for person in range(4):
        (folder := tmp_path / "site" / f"p{person}").mkdir(parents=True)
        for take in range(2):
            (folder / f"walk{take}.npy").write_bytes(generate_walk_npy(person, take))
    torch.manual_seed(0)  # the small model's weights are random
    net, info = load_model(write_small_model(tmp_path))
    training = info.training.model_copy(update={"people": ("p3",)})
    save_model(tmp_path / "model.safetensors", net, info.model_copy(update={"training": training, "calibration": {}}))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gaitdef", "calibrate", "site", "--model", "model.safetensors", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr()

    return run


def test_the_command_refuses_unfit_people_and_then_writes_a_model_and_a_plot(gaitdef, tmp_path):
    for arguments, cause in (
        ((), "--other-people"),
        (("--people", "p0,p1,p2"), "two walks each of 4 people"),
        (("--out", "nowhere/new.safetensors"), "cannot be written"),
    ):
        status, printed = gaitdef(*arguments)
        assert (status, cause in printed.err) == (1, True), printed

    status, printed = gaitdef("--other-people", "--json")
    assert status == 0, printed
    result = json.loads(printed.out)
    before, after = (Embedder(tmp_path / name, "cpu") for name in ("model.safetensors", result["model"]))
    calibration = read_calibration(after.calibration, before.fingerprint)
    assert (before.calibration, after.fingerprint) == ({}, before.fingerprint)
    assert (calibration.people, calibration.walks_each) == (4, 1)
    assert not calibration.is_in_range(DEFAULT_TARGET, 4, 8)
    assert (tmp_path / result["plot"]).read_bytes().startswith(b"\x89PNG")
    known = [row["known_named"] for row in result["trade_off"]]
    assert known == sorted(known)


def test_the_shipped_model_is_calibrated(shipped_embedder):
    assert read_calibration(shipped_embedder.calibration, shipped_embedder.fingerprint).is_in_range(
        DEFAULT_TARGET, 25, 100
    )

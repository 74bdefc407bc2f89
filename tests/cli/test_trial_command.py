"""`gaitdef trial` on a directory of synthetic videos and masks, with stub networks for detection and segmentation."""

import hashlib
import json
import os
import pickle
import shutil
import sys

import joblib
import pytest

from gaitdef.cli.main import main
from gaitdef.model import synthetic
from gaitdef.model.embedder import Embedder
from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.model.video.models import VideoModels
from gaitdef.training.data.datasets import CorpusOptions, read_corpus
from harness.live import generate_walk_npy, write_small_model
from harness.scenes import Crossing, render_scene

MARKUP = "<b>Zoë"
LATIN_1_NAME = os.fsdecode(b"J\xfcrgen")


@pytest.fixture
def run_trial(tmp_path, monkeypatch, capsys, stub_video_models):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = write_small_model(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gaitdef", "trial", "site", "--model", str(model), *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr()

    with joblib.parallel_config("sequential"):  # the stub networks exist only in this process
        yield run


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def test_a_trial_reads_videos_once_and_leaves_no_readable_masks(run_trial, tmp_path, monkeypatch):
    video = encode_rgb_video(render_scene([Crossing(1)]))
    contents = {
        "ada/door/monday.MP4": video,
        "ada/door/monday.txt": b"notes",
        "ada/door/.DS_Store": b"metadata",
        "ada/hall/1.npy": generate_walk_npy(1),
        f"{LATIN_1_NAME}/hall/1.pkl": pickle.dumps(synthetic.render_walk(3, frames=40)),
        "ada/hall/short.npy": generate_walk_npy(1, 1, frames=8),
        f"{MARKUP}/hall/1.npy": generate_walk_npy(2),
        f"{MARKUP}/hall/1 (copy).npy": generate_walk_npy(2),
    }
    write_files(tmp_path / "site", contents)
    status, printed = run_trial("--json", "--report", "trial.html", "--out", "site.safetensors")
    assert status == 0, printed
    results = json.loads(printed.out)
    assert {name: camera["passes"] for name, camera in results["cameras"].items()} == {"door": 1, "hall": 4}
    assert sum(results["cameras"]["hall"]["refused"].values()) == 1
    assert sorted(line.split(":")[0] for line in results["skipped"]) == [
        f"{MARKUP}/hall/1 (copy)",
        "ada/door/monday.txt",
    ]
    assert not results["has_enough_people"] and not any(step["is_used"] for step in results["adaptation"]["steps"])
    assert Embedder(tmp_path / "site.safetensors", "cpu").fingerprint == results["model"]
    report = (tmp_path / "trial.html").read_text()
    assert "&lt;b&gt;Zoë" in report and MARKUP not in report and "<svg" in report

    [entry] = (tmp_path / "cache/gaitdef/passes").iterdir()
    assert b"can_enrol" not in entry.read_bytes() and entry.name not in hashlib.sha256(video).hexdigest()
    monkeypatch.delattr(VideoModels, "load")
    status, printed = run_trial()
    assert (status, "too few people to know" in printed.out) == (0, True), printed
    corpus = read_corpus(tmp_path / "site", "ada", CorpusOptions(is_by_camera=True))
    assert corpus.labels[0] == ("ada", "monday.MP4", "door") and len(corpus.walks[0]) > 40


def test_an_unusable_directory_or_option_is_refused_with_its_cause(run_trial, tmp_path):
    write_files(tmp_path / "site", {"ada/front door/1.npy": generate_walk_npy(1), "ben/Front Door/1.npy": b""})
    status, printed = run_trial()
    assert (status, "may be one camera" in printed.err) == (1, True), printed
    shutil.rmtree(tmp_path / "site/ben")
    for arguments, cause in (
        (("--out", "site.safetensors"), "cannot be a `source`"),
        (("--out", "site/ada/front door/1.npy"), "must end in .safetensors"),
        (("--rotate", "hall=90"), "which no person has"),
        (("--rotate", "front door=45"), "--rotate: "),
        ((), "two people or more"),
    ):
        status, printed = run_trial(*arguments)
        assert (status, cause in printed.err) == (1, True), printed

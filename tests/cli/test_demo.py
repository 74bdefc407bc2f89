"""`gaitdef demo` as a new user runs it: its output, and the docs' examples. Every walker is synthetic."""

import json
import re
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from gaitdef.cli.demo import ENROLLED
from gaitdef.model import synthetic
from gaitdef.model.video.encoding import encode_rgb_video
from harness.scenes import Crossing, render_scene

EXAMPLES = (Path(__file__).parents[2] / "docs/examples.md").read_text()


@pytest.fixture
def demo_environment(demo, monkeypatch):
    for name, value in {"GAITDEF_URL": demo.url, "GAITDEF_API_KEY": demo.key, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(demo.samples)


def extract_code_blocks(language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", EXAMPLES, re.DOTALL))


def write_two_person_video(directory):
    crossings = [Crossing(ENROLLED["ben"], take=1), Crossing(ENROLLED["chloe"], take=1, start=30)]
    (directory / "two-people.mp4").write_bytes(encode_rgb_video(render_scene(crossings)))
    return directory / "two-people.mp4"


def test_the_demo_matches_an_enrolled_walker_and_rejects_an_impostor(demo):
    assert [(step["path"], step["subject"]) for step in demo.steps[2:]] == [
        ("ada-again.mp4", "ada"),
        ("stranger.mp4", None),
    ]


def test_the_curl_examples(demo_environment):
    process = subprocess.run(["bash", "-ec", extract_code_blocks("sh")], capture_output=True, text=True, check=True)
    enrolled, identified, verified = map(json.loads, process.stdout.strip().splitlines())
    assert (enrolled["subject"], identified["subject"], verified["decision"]) == ("emp-0042", "emp-0042", "unknown")


def test_the_python_examples(demo_environment, capsys, tmp_path):
    namespace = {}
    exec(extract_code_blocks("python"), namespace)
    namespace["list_people"](write_two_person_video(tmp_path))
    identify_line, compare_line, *tracks = (line.split(" from")[0] for line in capsys.readouterr().out.splitlines())
    assert (identify_line, tracks) == ("This is ada", ["ben", "chloe"]) and compare_line.endswith(
        "support for the same person"
    )

    background = cv2.resize(np.random.default_rng(0).integers(150, 220, (24, 70, 3), np.uint8), (700, 240))
    masks = synthetic.render_walk(ENROLLED["ada"], take=2, travel=0)
    video = encode_rgb_video(
        np.where(mask[..., None], 30, background[:, 4 * index : 4 * index + 352]) for index, mask in enumerate(masks)
    )
    (tmp_path / "panning.mp4").write_bytes(video)
    assert namespace["identify_with"](lambda frame: frame.mean(2) < 100, tmp_path / "panning.mp4")["subject"] == "ada"

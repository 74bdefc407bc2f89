"""Fixtures for recordings and cameras. They use the shipped model, and every clip is synthetic."""

import shutil
from functools import cache

import numpy as np
import pytest

from gaitdef.cli.demo import ENROLLED
from gaitdef.model.video.encoding import encode_rgb_video
from harness.live import wait_until
from harness.scenes import Crossing, render_scene

ADA, BEN, STRANGER = ENROLLED["ada"], ENROLLED["ben"], 77


@cache
def _encode_clip(person):
    return encode_rgb_video(render_scene([Crossing(person, take=3)]))


@pytest.fixture
def enrol_subjects():
    def enrol_subjects(http, gallery="default"):
        for subject, person in (("ada", ADA), ("ben", BEN)):
            path = f"/galleries/{gallery}/subjects/{subject}/walks"
            http.post(
                path, files={"walk": _encode_clip(person)}, data={"name": f"={subject.title()}"}
            ).raise_for_status()

    return enrol_subjects


@pytest.fixture
def enrolled_api(start_service, shipped_embedder, stub_video_models, enrol_subjects, tmp_path, tmp_path_factory):
    """A service with Ada and Ben. They are enrolled once in each process, and each test gets a copy of that data."""
    template_directory = tmp_path_factory.getbasetemp() / "enrolled"
    if not template_directory.exists():
        enrol_subjects(api := start_service(shipped_embedder, data_dir=tmp_path / "enrolling"))
        api.stop()
        (tmp_path / "enrolling").rename(template_directory)
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    return start_service(shipped_embedder)


@pytest.fixture(scope="session")
def recording():
    """64 s: Ada crosses from 1 s, a stranger from 8 s, and after the first save, Ben from 36 s and Ada from 58 s."""
    crossings = [Crossing(ADA, 0, 25), Crossing(STRANGER, 0, 200), Crossing(BEN, 0, 900), Crossing(ADA, 1, 1450)]
    return encode_rgb_video(np.concatenate([render_scene(crossings), render_scene([])[:41]]))


@pytest.fixture(scope="session")
def crossing_frames():
    """6 s of frames, in which Ada crosses."""
    return np.concatenate([render_scene([Crossing(ADA, start=15)]), render_scene([])[:26]])


@pytest.fixture
def wait_for_job():
    def wait_for_job(http, reply):
        path = f"/jobs/{reply.raise_for_status().json()['job_id']}"
        assert wait_until(lambda: http.get(path).json()["finished_at"], 120)
        return http.get(path).json()

    return wait_for_job

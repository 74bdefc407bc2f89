"""The real detector and segmenter, on KTH's walking videos. The first run downloads the two models."""

from pathlib import Path

import av
import numpy as np
import pytest

from gaitdef.gallery.embedding import compute_distances
from gaitdef.model.errors import VideoModelError
from gaitdef.model.passes import select_usable_passes
from gaitdef.model.request import ReadRequest
from gaitdef.model.upload import read_passes
from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.model.video.models import VideoModels

KTH = Path(__file__).parents[4] / "shared/data/kth"
pytestmark = pytest.mark.skipif(not KTH.is_dir(), reason="../shared, with the KTH videos, is absent")
MODELS = VideoModels()


@pytest.fixture(autouse=True)
def _downloaded():
    try:
        MODELS.load()
    except VideoModelError as error:
        pytest.skip(f"the video models could not be downloaded: {error.__cause__}")


def read_first_frames(person):
    with av.open(KTH / f"person{person}_d1.mp4") as video:
        return [frame.to_ndarray(format="rgb24") for frame, _ in zip(video.decode(video=0), range(75), strict=False)]


def test_two_people_side_by_side_are_each_nearest_to_their_own_later_walk(shipped_embedder):
    def embed_passes(passes):
        return shipped_embedder.embed(
            [shipped_embedder.prepare(walk_pass.walk.clip()) for walk_pass in select_usable_passes(passes)]
        )

    side_by_side = encode_rgb_video(map(np.hstack, zip(read_first_frames("01"), read_first_frames("03"), strict=True)))
    passes = sorted(read_passes([("", side_by_side)], models=MODELS), key=lambda walk_pass: walk_pass.point.x)
    later = [
        read_passes([("", (KTH / f"person{person}_d1.mp4").read_bytes())], ReadRequest(start=13, end=21), MODELS)[0]
        for person in ("01", "03")
    ]
    enrolled = embed_passes(later)
    assert [compute_distances(probe, enrolled).argmin() for probe in embed_passes(passes)] == [0, 1]

"""Synthetic embeddings of a site whose cameras each add an offset, for tests of trials and adaptation."""

import zlib

import numpy as np

from gaitdef.gallery.embedding import Floats, Reference
from gaitdef.gallery.scoring.trial import TrialWalk
from gaitdef.gallery.storage.vectors import round_embedding
from harness.live import build_synthetic_calibration

SHAPE = (4, 48)
NO_CONDITIONS = np.zeros((0, *SHAPE), np.float32)
CALIBRATION = build_synthetic_calibration("stand-in", far=0.5)  # for the default `camera_offset`


def generate_site(
    people: range, cameras: tuple[str, ...] = ("door", "hall"), clip_count: int = 2, camera_offset: float = 3
) -> list[TrialWalk]:
    """One pass for each clip. `camera_offset` is relative to the differences between people."""

    def draw_vector(*key: object) -> Floats:
        return np.random.default_rng(zlib.crc32(repr(key).encode())).standard_normal(SHAPE, np.float32)

    walks = []
    for person in people:
        for camera in cameras:
            for clip in range(clip_count):
                noise = 0.35 * draw_vector(person, camera, clip)
                strips = draw_vector(person) + camera_offset * draw_vector(camera) + noise
                reference = Reference(round_embedding(strips / np.linalg.norm(strips, axis=1, keepdims=True)), 1, 1)
                walks.append(TrialWalk(f"p{person:02}", camera, str(clip), reference, is_enrolled=True))
    return walks

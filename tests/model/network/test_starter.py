"""The compact preset against the prototype that defines the starter weights, on real walks."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from gaitdef.model.embedder import Embedder
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.presets import PRESETS
from gaitdef.model.silhouette.walk import Clip

SHARED = Path(__file__).parents[4] / "shared"
pytestmark = pytest.mark.skipif(not (SHARED / "starter").is_dir(), reason="../shared, with the starter, is absent")


def test_the_compact_preset_embeds_as_the_starter_does(build_narrow_network, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for directory in ("starter", "data"):
        monkeypatch.syspath_prepend(SHARED / directory)
    starter, codec = importlib.import_module("embed"), importlib.import_module("mask_codec")
    with np.load(SHARED / "data/casia-b/075-086.npz") as packed:
        lengths = packed["lengths"][:3]
        frames = np.zeros((lengths.sum(), 64, 44), np.uint8)
        codec.code(frames, packed["stream"], True)
    net = GaitDef(PRESETS["compact"])
    net.load_state_dict(load_file(SHARED / "starter/gaitdef-compact.safetensors"))
    embedder = Embedder(
        (net, build_narrow_network("compact")[1].model_copy(update={"network": net.config})), "cpu", exact=True
    )
    for walk in np.split(frames, lengths.cumsum()[:-1])[1:]:
        (actual,) = embedder.embed([embedder.prepare(Clip.of(walk))])
        assert np.linalg.norm(actual - starter.embed(starter.load(), walk).numpy(), axis=1).mean() < 0.005

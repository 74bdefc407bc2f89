import copy

import numpy as np
import pytest
import torch

from gaitdef.model import synthetic
from gaitdef.model.concurrency import use_checkpoint_handler
from gaitdef.model.embedder import Embedder
from gaitdef.model.errors import ModelError
from gaitdef.model.features.descriptors import encode_cadence_strip, estimate_stride_frames
from gaitdef.model.features.field import compute_displacements, rasterise_field, sample_contour_points
from gaitdef.model.features.registration import Schedule
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.model_file import load_model
from gaitdef.model.network.presets import PRESETS
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.model.silhouette.transforms import build_perturbed_walks, face_left
from gaitdef.model.silhouette.walk import Clip
from gaitdef.training.data.degradations import degrade_masks


@torch.no_grad()
def embed_reference(net, clip):
    """The unfolded network on one whole walk, and its cadence."""
    points = torch.from_numpy(sample_contour_points(clip.masks, 120))
    moves = compute_displacements(points[:-1], points[1:], Schedule()) * torch.from_numpy(clip.joined)[:, None, None]
    (strips,) = net(
        torch.from_numpy(clip.masks).float()[None, ..., None], rasterise_field(points[None, :-1], moves[None])
    )
    if not net.config.cadence:
        return strips.numpy()
    return np.vstack(
        [strips.numpy(), net.config.cadence * encode_cadence_strip(estimate_stride_frames(clip.masks), net.shape.dim)]
    )


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_the_papers_streams_have_the_published_sizes():
    streams = GaitDef(PRESETS["paper"]).streams
    assert [round(sum(p.numel() for p in stream.parameters()) / 1e6, 2) for stream in streams] == [2.48, 8.07]


@pytest.mark.parametrize("preset", [*PRESETS, "joined"])
def test_batching_and_chunking_change_nothing(build_narrow_network, masks, device, preset):
    net, info = (
        build_narrow_network(preset)
        if preset in PRESETS
        else build_narrow_network("swift", profile=PRESETS["profile"].profile)
    )
    reference, embedder = copy.deepcopy(net), Embedder((net, info), device, exact=True)
    embedder.runtime.max_steps = 24  # so that these walks are chunked, and batches end inside a walk
    clips = [Clip.of(masks[start : start + frames]) for start, frames in enumerate((4, 30, 31, 32, 72, 5, 103))]
    clips[2].joined[10] = False
    for actual, clip in zip(embedder.embed([embedder.prepare(clip) for clip in clips]), clips, strict=True):
        assert compute_relative_error(actual, embed_reference(reference, clip)) < 1e-4


def test_long_walks_are_padded_to_few_input_shapes_on_a_cpu(build_narrow_network, masks):
    net, info = build_narrow_network("swift", profile=PRESETS["profile"].profile)
    reference, embedder = copy.deepcopy(net), Embedder((net, info), "cpu", exact=True)
    sizes = set()
    net.silhouette.stem.register_forward_pre_hook(lambda _, inputs: sizes.add(inputs[0].shape))
    for frames in (96, 100, 104, 107):
        clip = Clip.of(masks[:frames])
        assert (
            compute_relative_error(embedder.embed([embedder.prepare(clip)])[0], embed_reference(reference, clip)) < 1e-4
        )
    assert len(sizes) == 1


@pytest.mark.parametrize("off", ["silhouette", "deformation"])
def test_either_stream_can_be_switched_off(build_narrow_network, masks, off):
    net, info = build_narrow_network(
        "compact", **{off: getattr(PRESETS["compact"], off).model_copy(update={"enabled": False})}
    )
    expected = embed_reference(net, Clip.of(masks[:20]))
    embedder = Embedder((net, info), "cpu", exact=True)
    assert len(net.streams) == 1
    assert compute_relative_error(embedder.embed([embedder.prepare(Clip.of(masks[:20]))])[0], expected) < 1e-4


def test_the_optimised_shipped_model_is_close_to_the_reference(masks, device):
    embedder = Embedder(device=device)
    lengths = (40, 25, 1700, 83) if device == "cuda" else (40,)
    walks = [embedder.prepare(Clip.of(masks[:frames])) for frames in lengths]
    actual = embedder.embed(walks)
    for index in {0, len(walks) - 1}:
        assert (
            compute_relative_error(actual[index], embed_reference(load_model()[0], Clip.of(walks[index].masks))) < 0.03
        )
    assert np.isfinite(actual).all()


def test_bfloat16_on_a_cpu_stays_close(build_narrow_network, masks, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    assert Embedder(build_narrow_network("swift"), "cpu").describe()["precision"] == "float32"
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    net, info = build_narrow_network("swift")
    expected = embed_reference(net, Clip.of(masks[:12]))
    embedder = Embedder((net, info), "cpu")
    assert embedder.describe()["precision"] == "bfloat16"
    assert compute_relative_error(embedder.embed([embedder.prepare(Clip.of(masks[:12]))])[0], expected) < 0.03


def test_a_walk_of_one_frame_is_looped(build_narrow_network, masks):
    embedder = Embedder(build_narrow_network("swift"), "cpu")
    single, repeated = embedder.embed([embedder.prepare(Clip.of(masks[frames])) for frames in ([0], [0] * 4)])
    np.testing.assert_array_equal(single, repeated)


def test_face_left_undoes_mirroring(masks):
    walk = masks[:60]
    np.testing.assert_array_equal(face_left(walk), walk)
    assert (face_left(walk[..., ::-1]) != walk).mean() < 0.001


@pytest.mark.parametrize(("name", "message"), [("cuda:99", "GAITDEF_DEVICE=cpu"), ("gpu", "auto, cpu, cuda")])
def test_a_missing_device_is_explained(name, message):
    with pytest.raises(ModelError, match=message):
        Embedder(device=name)


@pytest.mark.parametrize("kind", ["8 fps by repeats", "thickened 6%"])
def test_the_shipped_nuisances_separate_impostors_with_the_same_degradation(kind):
    clips = [
        convert_masks_to_walk(degrade_masks(synthetic.render_walk(person, frames=45), kind)).clip()
        for person in range(4)
    ]
    net, info = load_model()
    spreads = []
    for variant in (net.copy(), net):
        embedder = Embedder((variant, info), "cpu")
        spreads.append(embedder.embed([embedder.prepare(clip) for clip in clips]).std(0).mean())
    assert spreads[1] > 1.1 * spreads[0]


def test_a_walk_embedded_between_the_layers_of_another_changes_neither(build_narrow_network, masks, device):
    wide = PRESETS["swift"].silhouette.model_copy(update={"widths": (32,) * len(PRESETS["swift"].silhouette.widths)})
    net, info = build_narrow_network("swift")
    net = GaitDef(net.config.model_copy(update={"silhouette": wide})).eval()  # wide enough for Winograd's scratch
    embedder = Embedder((net, info), device, exact=True)
    embedder.runtime.max_steps = 24
    long, short = (embedder.prepare(Clip.of(walk_masks)) for walk_masks in (masks[:75], masks[7:11]))
    expected, interleaved = [embedder.embed([walk]) for walk in (long, short)], []

    def embed_short():
        with use_checkpoint_handler(None):
            interleaved.append(embedder.embed([short]))

    with use_checkpoint_handler(embed_short):
        np.testing.assert_array_equal(embedder.embed([long]), expected[0])
    assert len(interleaved) > (8 if device == "cpu" else 1)
    assert all(np.array_equal(embedding, expected[1]) for embedding in interleaved)


def test_twins_made_in_chunks_match_those_of_the_whole_walk(build_narrow_network, masks):
    embedder = Embedder(build_narrow_network("swift"), "cpu")
    walk = embedder.prepare(Clip.of(masks[:150]))
    np.testing.assert_array_equal(
        [twin.masks for twin in embedder.perturb_walk(walk)], build_perturbed_walks(walk.masks)
    )

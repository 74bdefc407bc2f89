import pytest
import torch

from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.presets import ACFEM, PRESETS, NetworkConfig, StreamConfig
from gaitdef.training.errors import DataError
from gaitdef.training.postprocess.shrink import (
    build_shrunk_config,
    fit_head,
    prune_streams,
    select_informative_channels,
)
from gaitdef.training.postprocess.whiten import write_head
from gaitdef.training.recipe import Shrink


def batch():
    return (torch.rand(2, 9, 64, 44, 1) < 0.5).float(), torch.empty(0)


def network(norm):
    torch.manual_seed(0)
    stream = StreamConfig(stem_stride=2, widths=(6, 6, 4), pools=((1, 2), (1, 1)), branches=ACFEM)
    net = GaitDef(NetworkConfig(silhouette=stream, norm=norm, dim=4, unit=True, time_pool="mean"))
    for _ in range(20):  # give the batch norms statistics of their own
        net(*batch())
    return net.eval()


def test_the_channels_kept_span_the_rest():
    torch.manual_seed(0)
    a, b, c = torch.randn(3, 500)
    kept = select_informative_channels([torch.stack([a, 0 * a, 3 * a, 0.1 * b, c, 2 * a], -1)], 3).tolist()
    assert {3, 4} < set(kept) and 1 not in kept and kept == sorted(kept)
    assert select_informative_channels([torch.zeros(9, 4)], 3).tolist() == [0, 1, 2]


@pytest.mark.parametrize("norm", [True, False])
@torch.no_grad()
def test_dropping_repeated_channels_changes_nothing(norm):
    wide = network(norm)
    for layer in (wide.silhouette.stem, wide.silhouette.blocks[0]):
        for weights in layer.state_dict().values():
            if weights.ndim:
                weights[3:] = weights[:3]
    cut = Shrink(widths=(3, 3, 4), last_without=("difference",))
    narrow, (unseen, _) = GaitDef(build_shrunk_config(wide.config, {"silhouette": cut})), batch()
    prune_streams(wide, narrow, [batch(), batch()])
    whole, _, context = wide.silhouette(unseen).chunk(3, -1)
    expected = torch.cat([whole, context], -1)
    assert (narrow.silhouette(unseen) - expected).norm() < 0.01 * expected.norm()


@torch.no_grad()
def test_narrowing_only_the_last_block_keeps_its_remaining_channels_exactly():
    wide = network(norm=True)
    narrow = GaitDef(build_shrunk_config(wide.config, {"silhouette": Shrink(widths=(6, 6, 2))}))
    prune_streams(wide, narrow, [batch()])
    unseen, _ = batch()
    differences = narrow.silhouette(unseen)[..., None] - wide.silhouette(unseen)[..., None, :]
    assert differences.abs().amax((0, 1)).amin(1).max() < 1e-5


@torch.no_grad()
def test_a_head_is_fitted_to_the_embeddings_of_one_that_adds_its_streams():
    torch.manual_seed(0)
    stream = StreamConfig(stem_stride=2, widths=(2, 4), pools=((1, 2),), branches=ACFEM)
    thin = stream.model_copy(update={"widths": (2, 2)})
    wide = GaitDef(NetworkConfig(silhouette=stream, deformation=thin, profile=thin, heads=2, dim=5)).eval()
    wide.neck.running_mean.normal_()
    narrow, rows = GaitDef(build_shrunk_config(wide.config, {})).eval(), torch.rand(300, 32, 24) + 1
    rows[:, :, 3] = 0.5  # a dead channel
    streams = list(rows.split([12, 6, 6], -1))
    write_head(narrow, *fit_head(rows[:200], wide.raw(streams)[:200]), wide.parts.norm())
    torch.testing.assert_close(narrow.raw(streams), wide.raw(streams), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("preset", "cuts", "cause"),
    [
        ("swift", {"profile": Shrink()}, "no profile stream"),
        ("swift", {"silhouette": Shrink(widths=(8, 128))}, "as many widths"),
        ("swift", {"deformation": Shrink(widths=(64, 32))}, "none larger"),
        ("swift", {"deformation": Shrink(last_without=("small", "medium", "large"))}, "must leave one"),
        ("paper", {"silhouette": Shrink()}, "paper preset"),
    ],
)
def test_impossible_cuts_are_refused_with_the_cause(preset, cuts, cause):
    with pytest.raises(DataError, match=cause):
        build_shrunk_config(PRESETS[preset], cuts)

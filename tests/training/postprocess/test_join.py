import pytest
import torch

from gaitdef.model.network.layers import GaitDef
from gaitdef.training.data.corpus import DataError
from gaitdef.training.postprocess.join import build_joined_config, join_networks
from gaitdef.training.recipe import load_recipe

PLAIN = "network={unit=false, emphasis=[1], dim=4}"


def load_network_config(recipe, *settings):
    return load_recipe(recipe, [PLAIN, *settings]).network


@torch.no_grad()
def test_the_joined_head_keeps_the_most_of_both():
    torch.manual_seed(0)
    base, new = (GaitDef(load_network_config(recipe)).eval() for recipe in ("swift", "profile"))
    rows = [torch.rand(50, 32, stream.outputs) for stream in (*base.streams, *new.streams)]
    apart = base.head(rows[:2]), new.head(rows[2:])
    net, returned = join_networks(base, new, apart, 0.5)
    assert (net.shape, net.config.cadence) == (base.shape, new.config.cadence)
    torch.testing.assert_close(net.head(rows), returned, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        [stream.state_dict() for stream in net.streams],
        [stream.state_dict() for stream in (*base.streams, new.profile)],
    )
    # The base alone has energy 1, and the two have 1.25.
    energy = returned.square().sum(-1).mean(0)
    assert energy.min() > 1.05 and energy.max() <= 1.25


@pytest.mark.parametrize(
    ("base", "new", "message"),
    [
        ("profile", "profile", "already"),
        ("swift", "swift", "Only a profile"),
        ("paper", "profile", "neck"),
        ("starter", "profile", "network.time_pool to 'max'"),
    ],
)
def test_networks_that_cannot_be_joined_say_why(base, new, message):
    with pytest.raises(DataError, match=message):
        build_joined_config(load_network_config(base), load_network_config(new))

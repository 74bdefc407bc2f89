import numpy as np
import pytest
import torch

from gaitdef.model import synthetic
from gaitdef.model.features.registration import Schedule
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.model_file import ModelInfo, Provenance
from gaitdef.model.network.presets import PRESETS
from gaitdef.model.silhouette.reading import convert_masks_to_walk


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(scope="session")
def masks():
    """A synthetic walker's aligned masks, pacing for 1,700 frames."""
    return np.tile(convert_masks_to_walk(synthetic.render_walk(3, frames=100)).clip().masks, (17, 1, 1))


@pytest.fixture
def build_narrow_network():
    """A preset with few channels, and seeded weights and batch statistics."""

    def build_narrow_network(preset, **changes):
        torch.manual_seed(0)
        config = PRESETS[preset].model_copy(update=changes)
        narrow_streams = {
            name: stream.model_copy(update={"widths": (8,) * len(stream.widths)})
            for name, stream in config.streams.items()
        }
        net = GaitDef(config.model_copy(update=narrow_streams)).eval()
        for module in net.modules():
            if isinstance(module, torch.nn.Conv3d):
                torch.nn.init.kaiming_normal_(module.weight)
            if isinstance(module, torch.nn.BatchNorm1d):
                module.running_mean.normal_(0, 0.3)
                module.running_var.uniform_(0.5, 2)
        provenance = Provenance(data="synthetic", terms="none", people=(), iterations=1)
        return net, ModelInfo(
            name="test", preset=preset, network=net.config, registration=Schedule(), training=provenance
        )

    return build_narrow_network

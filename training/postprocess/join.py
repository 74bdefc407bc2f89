"""Join a profile network to a trained model, as a further stream under one head.

The two networks are trained separately, so they make different mistakes. The embedding keeps the base model's size.
"""

import torch
from torch import Tensor

from gaitdef.model.network.layers import GaitDef
from gaitdef.model.network.presets import NetworkConfig
from gaitdef.training.errors import DataError
from gaitdef.training.postprocess.whiten import read_head, write_head


def build_joined_config(base: NetworkConfig, new: NetworkConfig) -> NetworkConfig:
    if "profile" in base.streams:
        raise DataError("The model of --from has a profile stream already. Fine-tune it, or start from one without.")
    if set(new.streams) != {"profile"} or new.heads != 1 or not (base.neck and new.neck):
        raise DataError("Only a profile stream with one head can be joined, and both networks need a neck.")
    for setting in ("norm", "time_pool"):
        if getattr(new, setting) != getattr(base, setting):
            raise DataError(f"Set network.{setting} to {getattr(base, setting)!r}, as in the model of --from.")
    return base.model_copy(update={"profile": new.profile, "cadence": new.cadence, "nuisances": 0, "conditions": 0})


@torch.no_grad()
def join_networks(
    base: GaitDef, new: GaitDef, embeddings: tuple[Tensor, Tensor], weight: float
) -> tuple[GaitDef, Tensor]:
    """Merge `new` into `base`. Returns the joined network and its neck's outputs.

    `embeddings` holds the two networks' neck outputs for the same walks.

    For each strip, the two outputs are concatenated and projected onto their principal components. The new network's
    output is first scaled to `weight` times the length of the base's.
    """
    net = GaitDef(build_joined_config(base.config, new.config)).eval()
    head = {name: tensor for name, tensor in net.state_dict().items() if name.startswith(("parts", "neck."))}
    net.load_state_dict(base.copy().state_dict() | new.copy().state_dict() | head)

    matrices, shifts, outputs = list[Tensor](), list[Tensor](), list[Tensor]()
    for network, neck_outputs, share in zip((base, new), embeddings, (1, weight), strict=True):
        rows = torch.arange(net.shape.strips) * network.shape.strips // net.shape.strips
        parts, shift = read_head(network)
        scale = share * neck_outputs.square().sum(-1).mean(0)[rows, None].add(1e-12).rsqrt()
        matrices.append(parts[rows] * scale[..., None])
        shifts.append(shift[rows] * scale)
        outputs.append(neck_outputs[:, rows] * scale)
    concatenated = torch.cat(outputs, -1).transpose(0, 1)
    axes = torch.linalg.eigh(concatenated.mT @ concatenated).eigenvectors[..., -net.shape.dim :]
    shares = axes.split([base.shape.dim, new.shape.dim], 1)
    parts = torch.cat([matrix @ share for matrix, share in zip(matrices, shares, strict=True)], 1)
    write_head(net, parts, (torch.cat(shifts, -1)[:, None] @ axes)[:, 0], base.parts.norm())
    return net, (concatenated @ axes).transpose(0, 1)

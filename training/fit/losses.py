"""The triplet loss and cross-entropy of each strip, and a verification loss on the served distance."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaitdef.model.network.layers import GaitDef
from gaitdef.training.recipe import Loss

LOSS_NAMES = ("triplet", "cross_entropy", "verification")
_SHARPNESS = 20  # the inverse temperature of the verification loss, per unit of distance


def compute_triplet_loss(embedding: Tensor, walks: int, loss: Loss) -> Tensor:
    """The batch-all triplet loss for each strip of a (B, strips, dim) batch. Each person has `walks` adjacent rows."""
    strips = embedding.transpose(0, 1)
    norms = strips.square().sum(-1)
    distance = (norms[:, :, None] + norms[:, None] - 2 * strips @ strips.mT).clamp_min(1e-6)  # (strips, B, B)
    if not loss.squared:
        distance = distance.sqrt()
    index = torch.arange(len(embedding), device=embedding.device)
    genuine_indices = (index // walks * walks)[:, None] + (index[:, None] + index[1:walks]) % walks  # (B, walks - 1)
    positive = distance.gather(2, genuine_indices.expand(len(strips), -1, -1))
    is_impostor = (index[:, None] // walks != index // walks)[:, None]
    terms = (positive[..., None] - distance[:, :, None] + loss.margin).relu() * is_impostor
    triplet_count = len(index) * (walks - 1) * (len(index) - walks)
    count = (terms > 0).sum((1, 2, 3)).clamp_min(1) if loss.average == "non-zero" else triplet_count
    return terms.sum((1, 2, 3)) / count


def compute_verification_loss(embedding: Tensor, emphasis: Tensor, walks: int) -> Tensor:
    """Penalise each genuine pair that is not nearer than every impostor pair of the batch, whoever those are.

    The service uses one threshold for everyone. A triplet loss allows each person and each camera their own.
    """
    strips = F.normalize(embedding, dim=-1).transpose(0, 1)
    distance = ((2 - 2 * strips @ strips.mT).clamp_min(1e-4).sqrt() * emphasis[:, None, None]).mean(0)
    index = torch.arange(len(embedding), device=embedding.device)
    is_same_person = index[:, None] // walks == index // walks
    is_genuine = is_same_person & (index[:, None] != index)
    nearest_impostor = torch.where(is_same_person, -1e4, -_SHARPNESS * distance).flatten().logsumexp(0)
    return (F.softplus(_SHARPNESS * distance + nearest_impostor) * is_genuine).sum() / is_genuine.sum()


class Objective(nn.Module):
    """The network with the classifier that only training needs."""

    def __init__(self, net: GaitDef, classes: int, walks: int, loss: Loss) -> None:
        super().__init__()
        self.net, self.walks, self.loss = net, walks, loss
        self.classifier = nn.Parameter(torch.randn(*net.shape, classes) * 0.3 / net.shape.dim**0.5)

    def forward(self, masks: Tensor, field: Tensor, classes: Tensor) -> Tensor:
        """The weighted losses, in the order of `LOSS_NAMES`."""
        embedding, emphasis = self.net(masks, field), self.net.emphasis
        logits = (embedding.transpose(0, 1) @ self.classifier).float()  # (strips, B, classes)
        with torch.autocast(masks.device.type, enabled=False):
            entropy = F.cross_entropy(
                logits.flatten(0, 1), classes.repeat(len(logits)), reduction="none", label_smoothing=self.loss.smoothing
            ).view(len(logits), -1)
            losses = torch.stack(
                [compute_triplet_loss(embedding, self.walks, self.loss), self.loss.classifier * entropy.mean(1)]
            )
            verification = self.loss.verification * compute_verification_loss(embedding, emphasis, self.walks)
            return torch.cat([(losses * emphasis).mean(1), verification[None]])

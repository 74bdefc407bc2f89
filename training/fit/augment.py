"""Augmentation of body shape, clothing and segmentation. Each is drawn once per walk, for all of its frames.

Masks are (B, T, 64, 44), and each random parameter is (B, 1, 1, 1).
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gaitdef.model.features.field import rasterise_field
from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.training.fit.sampler import SampledBatch
from gaitdef.training.recipe import Recipe

CENTRE_X = (WIDTH - 1) / 2


class RandomParameters:
    """Draws one random parameter for each walk of a batch, and holds the pixel coordinates `x` and `y`."""

    def __init__(self, masks: Tensor) -> None:
        self.template = masks.new_empty(len(masks), 1, 1, 1)
        self.y = torch.arange(HEIGHT, device=masks.device, dtype=masks.dtype).view(1, 1, -1, 1)
        self.x = torch.arange(WIDTH, device=masks.device, dtype=masks.dtype).view(1, 1, 1, -1) - CENTRE_X

    def uniform(self, low: float, high: float) -> Tensor:
        return torch.empty_like(self.template).uniform_(low, high)

    def bernoulli(self, probability: float) -> Tensor:
        return torch.rand_like(self.template) < probability

    def weigh_rows(self, top: Tensor, bottom: Tensor) -> Tensor:
        """A weight for each row: 1 between `top` and `bottom`, fading to 0 over a few rows."""
        return (torch.minimum(self.y - top, bottom - self.y) / 4 + 0.5).clamp(0, 1)


def sample_bilinear(images: Tensor, coordinates: Tensor, padding: str) -> Tensor:
    """Sample (B, C, 64, 44) images bilinearly at (B, M, N, 2) pixel coordinates."""
    grid = torch.stack([coordinates[..., 0] / (WIDTH - 1), coordinates[..., 1] / (HEIGHT - 1)], -1) * 2 - 1
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=True)


def draw_backward_warp(draw: SampledBatch, recipe: Recipe, random: RandomParameters) -> Tensor:
    """A random backward warp, (B, 2, 64, 44): the offset from each output pixel to the input pixel that it reads."""
    augment, x, y = recipe.augment, random.x, random.y
    knots = torch.stack([draw.heights, draw.widths], 1)
    heights, widths = F.interpolate(knots, HEIGHT, mode="linear", align_corners=True)[..., None].split(1, 1)
    warp = random.bernoulli(augment.warp)
    torso = (
        random.bernoulli(augment.torso)
        * random.uniform(-0.1, 0.45)
        * random.weigh_rows(random.uniform(9, 13), random.uniform(30, 46))
    )
    scale = widths.exp() * (1 + torso) * (1 + warp * random.uniform(-0.08, 0.08))
    dx = x / scale - x + warp * (random.uniform(-0.08, 0.08) * (y - HEIGHT / 2) + random.uniform(-2, 2))
    dy = heights + warp * (random.uniform(-0.06, 0.06) * x + random.uniform(-0.7, 0.7))
    if recipe.variants.count > 1:  # jitter rows, so that a variant cannot be recognised by which rows it repeats
        dy = dy + random.uniform(-0.4, 0.4) * (y % (HEIGHT - 1) > 0)
    if augment.cut:
        crop_fraction = random.bernoulli(augment.cut) * random.uniform(0.03, 0.25)
        dx, dy = dx - crop_fraction * x, dy - crop_fraction * (y - random.bernoulli(0.3) * HEIGHT)
    return torch.cat(torch.broadcast_tensors(dx, dy), 1)


def warp_points(points: Tensor, displacements: Tensor, origin: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
    shift = -origin
    for _ in range(3):  # invert the backward warp by fixed-point iteration
        shift = -sample_bilinear(origin, (pixels + shift).permute(0, 2, 3, 1), "border")
    start, end = (
        positions + sample_bilinear(shift, positions, "border").permute(0, 2, 3, 1)
        for positions in (points, points + displacements)
    )
    return start, end - start


def blur_masks(masks: Tensor, weigh_rows: int, columns: int, times: int = 1) -> Tensor:
    """A box filter, computed as two matrix products, which is many times faster on a CPU than average pooling."""

    def build_band_matrix(size: int, box: int) -> Tensor:
        index = torch.arange(size, device=masks.device)
        return (((index[:, None] - index).abs() <= box // 2) / box).matrix_power(times)

    return build_band_matrix(HEIGHT, weigh_rows) @ (masks @ build_band_matrix(WIDTH, columns))


def add_coat(masks: Tensor, random: RandomParameters) -> Tensor:
    """A coat widens the body, hides its folds and closes the gaps under the arms."""
    level = 1 - random.uniform(0.55, 0.9) * random.weigh_rows(random.uniform(8, 14), random.uniform(30, 48))
    return torch.maximum(masks, blur_masks(masks, 5, 7) > level + 1e-3)


def add_bag(masks: Tensor, random: RandomParameters) -> Tensor:
    """Add a bag: a rounded box on the back, at the hip or in a hand."""
    dx = (random.x - random.uniform(-8, 8)) / random.uniform(2.5, 6.5)
    dy = (random.y - random.uniform(17, 43)) / random.uniform(4, 8)
    return torch.maximum(masks, (dx.abs() ** 3 + dy.abs() ** 3 < 1).float())


def vary_thickness(masks: Tensor, random: RandomParameters) -> Tensor:
    """Make the body from one pixel thinner to two pixels thicker, to imitate different segmenters."""
    return blur_masks(masks, 3, 3, times=2).gt_(random.uniform(0.05, 0.75))


def apply_to_fraction(
    masks: Tensor, probability: float, transform: Callable[[Tensor, RandomParameters], Tensor]
) -> None:
    """Apply `transform`, in place, to each walk with `probability`.

    It is computed only for a subset of the batch. That subset has a fixed size, because a CUDA graph needs fixed
    shapes.
    """
    if subset_size := math.ceil(probability * len(masks)):
        indices = torch.rand(len(masks), device=masks.device).topk(subset_size).indices
        subset = masks.index_select(0, indices)
        random = RandomParameters(subset)
        masks.index_copy_(
            0,
            indices,
            torch.where(random.bernoulli(probability * len(masks) / subset_size), transform(subset, random), subset),
        )


def augment_batch(draw: SampledBatch, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The network's inputs: (B, T, 64, 44, 1) masks and their (B, T - 1, 64, 44, 2) field."""
    probabilities, random = recipe.augment, RandomParameters(draw.masks)
    origin = draw_backward_warp(draw, recipe, random)
    pixels = torch.cat(torch.broadcast_tensors(random.x + CENTRE_X, random.y), 1)
    masks = sample_bilinear(draw.masks, (pixels + origin).permute(0, 2, 3, 1), "zeros")
    # Binarise each frame at its own random threshold, so that sub-pixel warps show in some frames.
    masks.gt_(torch.empty_like(masks[:, :, :1, :1]).uniform_(0.15, 0.85))
    for transform, probability in (
        (add_coat, probabilities.coat),
        (add_bag, probabilities.bag),
        (vary_thickness, probabilities.thickness),
    ):
        apply_to_fraction(masks, probability, transform)

    box = (random.x - random.uniform(-12, 12)).abs() < random.uniform(3, 10)
    box = box & ((random.y - random.uniform(0, HEIGHT)).abs() < random.uniform(3, 10))
    kept, mirror = (~(box & random.bernoulli(probabilities.erase))).float(), random.bernoulli(probabilities.mirror)
    masks = (torch.where(mirror, masks.flip(-1), masks) if probabilities.mirror else masks).mul_(kept)
    if "deformation" not in recipe.network.streams:
        return masks[..., None], masks.new_empty(0)

    points, displacements = warp_points(draw.points, draw.moves, origin, pixels)
    points[..., :1] = torch.where(mirror, WIDTH - 1 - points[..., :1], points[..., :1])
    displacements[..., :1] = torch.where(mirror, -displacements[..., :1], displacements[..., :1])
    return masks[..., None], rasterise_field(points, displacements) * kept[..., None]

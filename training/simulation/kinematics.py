"""Batched random parameters, rotations and ellipsoids, from which synthetic walkers are built.

Lengths are in body heights and angles in degrees. The body frame is x forward, y left and z up. A parameter has shape
(B, 1), and a value that changes over time has shape (B, T).
"""

from functools import reduce
from typing import Literal

import torch
from torch import Tensor

LATENT_SIZE = 256
type Value = Tensor | float


class RandomParameters:
    """Turns successive columns of a (B, N) matrix of standard normal values into parameters.

    Equal rows give equal parameters, which is how two walks share a person, an outfit or a camera.
    """

    def __init__(self, latents: Tensor) -> None:
        self._latents, self._offset = latents, 0

    def normal(self, mean: Value = 0.0, std: Value = 1.0, count: int = 1) -> Tensor:
        self._offset += count
        if self._offset > self._latents.shape[1]:
            raise IndexError(f"{self._offset} parameters were drawn from {self._latents.shape[1]} latents")
        return mean + std * self._latents[:, self._offset - count : self._offset]

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        quantile: Tensor = torch.special.ndtr(self.normal())
        return low + (high - low) * quantile

    def bernoulli(self, probability: float) -> Tensor:
        return (self.uniform() < probability).float()


def make_rotation(axis: Literal["x", "y", "z"], degrees: Tensor) -> Tensor:
    radians = torch.deg2rad(degrees)
    cos, sin, one, zero = radians.cos(), radians.sin(), torch.ones_like(radians), torch.zeros_like(radians)
    entries = {
        "x": (one, zero, zero, zero, cos, -sin, zero, sin, cos),
        "y": (cos, zero, sin, zero, one, zero, -sin, zero, cos),
        "z": (cos, -sin, zero, sin, cos, zero, zero, zero, one),
    }[axis]
    return torch.unflatten(torch.stack(entries, -1), -1, (3, 3))


def rotate_frame(parent: Tensor | None = None, **degrees: Tensor) -> Tensor:
    """Rotate `parent` about its own axes, in the order of the keywords: `rotate_frame(trunk, z=yaw, x=roll)`."""
    rotations = [make_rotation(axis, angle) for axis, angle in degrees.items()]  # type: ignore[arg-type]
    return reduce(torch.matmul, rotations if parent is None else [parent, *rotations])


def make_vector(like: Tensor, *components: Value) -> Tensor:
    """Stack `components` into a (B, 1 or T, len(components)) tensor with the batch size and device of `like`."""
    zero = like.new_zeros(len(like), 1)
    return torch.stack(torch.broadcast_tensors(*(zero + component for component in components)), -1)


def translate_point(origin: Tensor, frame: Tensor, x: Value = 0.0, y: Value = 0.0, z: Value = 0.0) -> Tensor:
    """Move `origin` along the axes of `frame`."""
    return origin + (frame * make_vector(origin, x, y, z)[..., None, :]).sum(-1)


class Ellipsoids:
    """The parts of B bodies over `frame_count` frames."""

    def __init__(self, frame_count: int) -> None:
        self._frame_count, self._centres, self._axes = frame_count, list[Tensor](), list[Tensor]()

    def add(self, centre: Tensor, frame: Tensor, x: Value, y: Value, z: Value, is_present: Value = 1.0) -> None:
        """Add one part with the radii `x`, `y` and `z`. Where `is_present` is 0, its axes are zero."""
        radii = make_vector(centre, x, y, z) * make_vector(centre, is_present)
        self._centres.append(centre.expand(-1, self._frame_count, -1))
        self._axes.append((frame * radii[..., None, :]).expand(-1, self._frame_count, -1, -1))

    def stack(self) -> Tensor:
        """Returns (B, T, 3, 4, K): for each of K parts, three scaled axes and the centre, as columns."""
        return torch.cat([torch.stack(self._axes, -1), torch.stack(self._centres, -1)[..., None, :]], -2)

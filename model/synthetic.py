"""Synthetic walkers for tests and the demo. They are drawings: never quote accuracy from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

IMAGE_HEIGHT, IMAGE_WIDTH = 240, 352
Vector = NDArray[np.float64]  # forward, up and to the left, in body heights
# A cross-section: its centre, then its half depth, half height and half breadth.
Section = tuple[Vector, tuple[float, float, float]]


@dataclass(frozen=True)
class Walker:
    """One person's build, in body heights, and gait, with angles in radians."""

    pixels: float
    hip: float
    head: float
    neck: float
    shoulders: float
    chest: float
    belly: float
    seat: float
    limbs: float
    arm: float
    stance: float
    cycle: float  # frames for two steps, at 25 fps
    stride: float
    knee: float
    swing: float
    elbow: float
    lean: float
    stoop: float
    sway: float
    hem: float  # how far a coat hangs below the hips
    pack: float  # a backpack's depth, if above zero
    hair: float

    @classmethod
    def from_seed(cls, person: int) -> Self:
        ranges = {
            "pixels": (125, 155), "hip": (0.46, 0.55), "head": (0.056, 0.068), "neck": (0.024, 0.034),
            "shoulders": (0.098, 0.135), "chest": (0.058, 0.092), "belly": (0.052, 0.095), "seat": (0.06, 0.088),
            "limbs": (0.95, 1.25), "arm": (0.155, 0.19), "stance": (0.038, 0.06), "cycle": (22, 29),
            "stride": (0.27, 0.44), "knee": (1.0, 1.35), "swing": (0.1, 0.55), "elbow": (0.1, 0.7),
            "lean": (-0.06, 0.13), "stoop": (-0.005, 0.04), "sway": (0.012, 0.022),
            "hem": (-0.05, 0.17), "pack": (-0.07, 0.06), "hair": (-0.02, 0.03),
        }  # fmt: skip
        rng = np.random.default_rng([1, person])
        return cls(**{name: rng.uniform(*bounds) for name, bounds in ranges.items()})

    def parts(self, phase: float) -> Iterator[list[Section]]:
        """Trunk, head and limbs at one moment of the cycle, each a chain of sections."""
        pelvis = np.array([0, self.hip, self.sway * np.sin(phase)])
        spine = -_make_limb_vector(-self.lean, 1 - 2.5 * self.head - self.hip) + np.array([0, 0, 0.7 * pelvis[2]])
        collar = pelvis + spine
        head = collar + np.array([self.stoop, 1.45 * self.head, 0])
        yield [
            (pelvis, (self.seat, 0.06, self.stance + 0.048)),
            (pelvis + 0.35 * spine, (self.belly, 0.06, 0.5 * self.belly + 0.052)),
            (pelvis + 0.7 * spine, (self.chest, 0.06, self.shoulders - 0.02)),
            (pelvis + 0.88 * spine, (0.7 * self.chest, 0.04, self.shoulders)),
        ]
        yield [_make_sphere(collar, self.neck), _make_sphere(head, self.neck)]
        yield [(head, (0.95 * self.head, 1.05 * self.head, 0.8 * self.head))] * 2
        yield [
            _make_sphere(head, 0.7 * self.head),
            _make_sphere(head + np.array([-0.03, -0.04, 0]), 0.02 + max(self.hair, 0)),
        ]
        if self.hem > 0:
            skirt = (self.seat + 0.15 * self.hem, 0.02, self.stance + 0.05)
            yield [(pelvis, (self.seat, 0.06, self.stance + 0.048)), (pelvis + _make_limb_vector(0.1, self.hem), skirt)]
        if self.pack > 0:
            behind = pelvis - np.array([self.chest, 0, 0])
            yield [(behind + fraction * spine, (self.pack, 0.04, 0.08)) for fraction in (0.35, 0.75)]
        for side, limb_phase in ((1, phase), (-1, phase + np.pi)):
            yield from self._build_leg(pelvis + np.array([0, 0, side * self.stance]), limb_phase)
            yield self._build_arm(
                pelvis + 0.88 * spine + np.array([0, 0, side * (self.shoulders - 0.015)]), side, limb_phase
            )

    def _build_leg(self, hip: Vector, phase: float) -> Iterator[list[Section]]:
        thigh = 0.1 + self.stride * np.cos(phase + 0.3)
        # The knee flexes in the swing phase, and slightly under load in the stance phase.
        bend = self.knee * _compute_pulse(phase, 4.55, 2.2) + 0.22 * _compute_pulse(phase, 0.9, 4)
        inward = np.array([0, 0, -0.15 * hip[2]])  # people set their feet down near one line
        knee = hip + _make_limb_vector(thigh, 0.48 * self.hip) + inward
        ankle = knee + _make_limb_vector(thigh - bend, 0.46 * self.hip) + inward
        toe = ankle + _make_limb_vector(1.4 + 0.8 * (thigh - bend), 0.09)
        yield [
            _make_sphere(hip, 0.054 * self.limbs),
            _make_sphere(knee, 0.038 * self.limbs),
            _make_sphere(ankle, 0.026 * self.limbs),
        ]
        yield [_make_sphere(ankle, 0.028), _make_sphere(toe, 0.018)]

    def _build_arm(self, shoulder: Vector, side: int, phase: float) -> list[Section]:
        upper = -self.swing * np.cos(phase) - 0.05
        outward = np.array([0, 0, 0.012 * side])
        elbow = shoulder + _make_limb_vector(upper, self.arm) + outward
        hand = elbow + _make_limb_vector(1.4 * upper + self.elbow, 1.1 * self.arm)
        return [
            _make_sphere(shoulder, 0.032 * self.limbs),
            _make_sphere(elbow, 0.027 * self.limbs),
            _make_sphere(hand, 0.019),
        ]


def render_walk(
    person: int, *, frames: int = 80, view: float = 90.0, take: int = 0, travel: int = 210
) -> NDArray[np.uint8]:
    """(frames, 240, 352) raw masks of 0 and 255, at 25 fps.

    `view` follows CASIA-B: 0 faces the camera, 90 walks to the left and 180 walks away. Each `take` is another walk
    by the same person, with its own start, pace and distance. Seen from the side, it covers `travel` pixels.
    """
    walker = Walker.from_seed(person)
    rng = np.random.default_rng([2, person, take])
    start, pace, size = rng.uniform(0, 2 * np.pi), rng.uniform(0.98, 1.02), rng.uniform(0.97, 1.03)
    sin, cos = np.sin(np.radians(view)), np.cos(np.radians(view))
    camera = np.array([[-sin, 0, cos], [0.28 * cos, -1, 0.2 * sin]])  # the camera looks slightly down
    circle = np.exp(2j * np.pi * np.arange(16) / 16).view(np.float64).reshape(-1, 2)
    masks = np.zeros((frames, IMAGE_HEIGHT, IMAGE_WIDTH), np.uint8)
    for index, mask in enumerate(masks):
        progress = (index - (frames - 1) / 2) / max(frames - 1, 79)  # a long walk stays in view
        scale = walker.pixels * size * (1 + 0.2 * cos * progress)
        parts = list(walker.parts(start + 2 * np.pi * index * pace / walker.cycle))
        floor = min(centre[1] - radii[1] for part in parts for centre, radii in part)
        origin = np.array([IMAGE_WIDTH / 2 - travel * sin * progress, 205 + floor * scale])
        for part in parts:
            rings = [camera @ centre + circle * np.linalg.norm(camera * radii, axis=1) for centre, radii in part]
            for pair in pairwise(rings):
                outline = ((origin + scale * np.concatenate(pair)) * 16).astype(np.int32)
                cv2.fillConvexPoly(mask, cv2.convexHull(outline), 255, shift=4)
    return masks


def _make_limb_vector(angle: float, length: float) -> Vector:
    """A vector of `length`, rotated `angle` radians forward from straight down."""
    return np.array([np.sin(angle) * length, -np.cos(angle) * length, 0])


def _make_sphere(centre: Vector, radius: float) -> Section:
    return centre, (radius, radius, radius)


def _compute_pulse(phase: float, peak: float, sharpness: float) -> float:
    return float(np.exp(sharpness * (np.cos(phase - peak) - 1)))

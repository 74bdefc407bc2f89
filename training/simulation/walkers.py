"""Synthetic walkers: articulated bodies of about 70 ellipsoids, each with its own build, gait and outfit.

The numbers are plausible proportions and joint angles for adults, in the units of `kinematics`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gaitdef.model.silhouette.walk import MODEL_FPS
from gaitdef.training.simulation.kinematics import (
    Ellipsoids,
    RandomParameters,
    Value,
    rotate_frame,
    translate_point,
)

# Typical sagittal angles at 5% steps of the gait cycle, from heel strike.
_THIGH = (22, 21.5, 20, 16, 11, 6, 1, -3.5, -8, -12.5, -16, -16.5, -11, -2, 7, 15, 21, 24.5, 25, 23)
_KNEE = (4, 11, 18, 20, 18, 14, 11, 8, 7, 8, 13, 23, 38, 54, 62, 62, 54, 38, 18, 4)
_ANKLE = (0, -4, -4, 1, 4, 6, 7, 8.5, 10, 10, 6, -4, -14, -16, -8, -2, 1, 1, 0, 1)
_GAIT_NOISE = 0.25  # the standard deviation of one person's gait between walks, where that between people is 1


def build_walkers(identity: Tensor, outfit: Tensor, frame_count: int) -> Tensor:
    """Pose one walk for each row of the (B, 2 * LATENT_SIZE) `identity` and (B, LATENT_SIZE) `outfit` latents.

    Returns `Ellipsoids.stack`. The speed, starting phase and drift of each walk come from torch's global generator.
    """
    walker = _Walker(identity, outfit, frame_count)
    walker.add_torso()
    walker.add_head()
    walker.add_hem(walker.add_legs())
    walker.add_arms()
    return walker.parts.stack()


def _evaluate_harmonics(coefficients: Tensor, phase: Tensor) -> Tensor:
    """The Fourier series with (B, 2 * H) cosine and sine `coefficients`, at the (B, T) `phase` in cycles."""
    angle = math.tau * phase[..., None] * torch.arange(1, coefficients.shape[1] // 2 + 1, device=phase.device)
    return (torch.cat([angle.cos(), angle.sin()], -1) * coefficients[:, None]).sum(-1)


class _Walker:
    """Holds the parameters that several body parts share. Each `add_` method draws the rest of its own."""

    def __init__(self, identity: Tensor, outfit: Tensor, frame_count: int) -> None:
        body_latents, gait_latents = identity.chunk(2, 1)
        self.body, self.clothes = body, clothes = RandomParameters(body_latents), RandomParameters(outfit)
        self.gait = gait = RandomParameters(gait_latents + _GAIT_NOISE * torch.randn_like(gait_latents))
        self.walk = walk = RandomParameters(torch.randn_like(outfit))
        self.seconds = torch.arange(frame_count, device=identity.device)[None] / MODEL_FPS
        self.parts, self.root = Ellipsoids(frame_count), identity.new_zeros(len(identity), 1, 3)

        self.speed = walk.normal(0, 0.06 + 0.14 * walk.bernoulli(0.25)).clamp(-0.35, 0.35).exp()  # some walks hurry
        period = 1.07 * gait.normal(0, 0.065).exp() / self.speed.sqrt()
        self.phase = self.seconds / period + walk.uniform() + self.draw_drift(0.008)
        self.amplitude = gait.normal(1, 0.08) * self.speed.sqrt()

        self.female, mass = body.bernoulli(0.5), body.normal()
        self.fat = 0.085 * mass + 0.02 * mass.clamp_min(0) ** 2 + clothes.normal(0, 0.012)
        self.torso_length, self.kyphosis = body.normal(0.295, 0.011), gait.normal(0, 0.007)
        self.has_coat, self.has_skirt = clothes.bernoulli(0.35), clothes.bernoulli(0.14) * self.female
        self.has_backpack = clothes.bernoulli(0.14)
        self.looseness = clothes.uniform(0.001, 0.011) + self.has_coat * clothes.uniform(0.003, 0.02)

        self.pelvis_yaw = self.draw_wave(gait.normal(4.5, 1.8), 0)
        self.thorax_yaw = gait.normal(0, 1.5) - self.draw_wave(gait.normal(3.5, 1.6), 0.03, 0.1)
        self.sway = self.draw_wave(gait.normal(1, 0.8), 0.3, 0.1)
        lean = gait.normal(2, 2.6) + self.draw_wave(gait.normal(0.8, 0.4), 0.2, 0.12, 2) + self.draw_drift(0.6)
        self.pelvis = rotate_frame(z=-self.pelvis_yaw, x=self.draw_wave(gait.normal(2.5, 1.2), 0.15))
        self.trunk = rotate_frame(y=lean + 2 * self.has_backpack + 6 * self.speed.log(), x=gait.normal() - self.sway)
        self.thorax = rotate_frame(self.trunk, z=-self.thorax_yaw, x=gait.normal(0, 1.3))
        self.widths, self.depths, self.offsets = self.draw_torso_sections()
        self.neck_base = translate_point(self.root, self.trunk, self.offsets[:, -1:], 0, self.torso_length)

    def make_table(self, *values: float) -> Tensor:
        return self.root.new_tensor(values)

    def draw_drift(self, std: float) -> Tensor:
        """A slow oscillation that belongs to this walk alone."""
        walk = self.walk
        return walk.normal(0, std) * torch.sin(walk.uniform(1, 5) * self.seconds + walk.uniform(0, math.tau))

    def draw_wave(self, size: Tensor, lag: float, lag_std: float = 0.06, harmonic: int = 1) -> Tensor:
        return size * torch.cos(math.tau * (harmonic * self.phase - self.gait.normal(lag, lag_std)))

    def draw_joint_angles(self, typical_curve: tuple[float, ...], std: float, amplitude: Tensor) -> list[Tensor]:
        """One joint's (B, T) angles on the left and the right, as a person's own deviation from `typical_curve`."""
        gait, spectrum = self.gait, torch.fft.rfft(self.make_table(*typical_curve), norm="forward")
        typical = 2 * torch.cat([spectrum[1:7].real, -spectrum[1:7].imag])
        stds = std * self.make_table(*(1, 0.75, 0.5, 0.25, 0.12, 0.06) * 2)
        shared = typical * amplitude * gait.normal(1, 0.07) + gait.normal(0, stds, 12)
        asymmetry, mean = gait.normal(0, 0.3 * stds, 12), spectrum[0].real + gait.normal(0, std)
        return [
            mean + _evaluate_harmonics(coefficients, self.phase + side / 2) + self.draw_drift(0.9)
            for side, coefficients in enumerate((shared + asymmetry, shared - asymmetry))
        ]

    def draw_torso_sections(self) -> tuple[Tensor, Tensor, Tensor]:
        """The (B, 7) half widths, half depths and forward offsets of the torso, from the seat to the shoulders."""
        table, body, fat = self.make_table, self.body, self.fat

        def draw_smooth_noise(std: float) -> Tensor:
            return F.interpolate(body.normal(0, std, 4)[:, None], 7, mode="linear", align_corners=True)[:, 0]

        widths = (table(96, 98, 91, 88, 93, 96, 82) + self.female * table(6, 5, -4, -9, -8, -9, -8)) / 1000
        widths = widths * (fat * table(0.8, 0.9, 1.2, 1.2, 0.9, 0.6, 0.4) + draw_smooth_noise(0.04)).exp()
        depths = table(60, 66, 61, 61, 66, 63, 48) / 1000
        depths = depths + self.female * body.uniform(0, 0.012) * table(0.3, 0.3, -0.3, -0.3, 0.8, 0, -0.3)
        depths = depths * (fat * table(0.9, 1.2, 1.8, 1.7, 1.2, 0.8, 0.5) + draw_smooth_noise(0.055)).exp()
        offsets = (body.normal(1, 0.5) * table(-8, -7, 6, 11, 6, -4, -9) + fat * table(0, 20, 60, 60, 20, 0, 0)) / 1000
        offsets = offsets + self.kyphosis * table(0, 0, -0.2, -0.6, -0.8, -0.2, 0.9) + draw_smooth_noise(0.003)
        # A loose top hangs from the chest to the hips, and hides the waist.
        drape = (self.clothes.uniform(0.1, 0.9) + 0.5 * self.has_coat).clamp_max(1) * table(0, 0, 1, 1, 0, 0, 0)
        widths = widths + drape * ((widths[:, 1:2] + widths[:, 4:5]) / 2 - widths).clamp_min(0)
        depths = depths + drape * ((depths[:, 1:2] + depths[:, 4:5]) / 2 + 0.005 - depths).clamp_min(0)
        padding = self.looseness * table(0.6, 1, 1.1, 1.1, 1, 0.7, 0.5)
        return widths + padding, depths + padding, offsets

    def add_torso(self) -> None:
        heights, radii = (-0.08, 0.1, 0.28, 0.46, 0.64, 0.8, 0.93), (0.06, 0.075, 0.08, 0.08, 0.08, 0.07, 0.04)
        for level, (height, radius) in enumerate(zip(heights, radii, strict=True)):
            width, depth, offset = (values[:, level, None] for values in (self.widths, self.depths, self.offsets))
            frame = rotate_frame(self.trunk, z=-torch.lerp(self.pelvis_yaw, self.thorax_yaw, level / 6))
            centre = translate_point(self.root, self.trunk, offset, 0, height * self.torso_length)
            self.parts.add(centre, frame, depth, width, radius)
        depth, pack_height = self.clothes.uniform(0.035, 0.065), self.clothes.uniform(0.12, 0.18)
        for shift in (-0.04, 0.04):
            centre = translate_point(self.root, self.trunk, -0.055 - depth + shift / 5, 0, pack_height + shift)
            self.parts.add(centre, self.thorax, depth, 0.085, 0.085, self.has_backpack)

    def add_head(self) -> None:
        body, gait, clothes, walk, add = self.body, self.gait, self.clothes, self.walk, self.parts.add
        neck, neck_length = (
            rotate_frame(self.trunk, y=gait.normal(16, 7) + 500 * self.kyphosis),
            body.normal(0.05, 0.008),
        )
        neck_radius = body.normal(0.033, 0.002) * self.fat.exp() - 0.004 * self.female
        add(translate_point(self.neck_base, neck, z=neck_length / 2), neck, neck_radius, neck_radius, 0.06)
        collar = neck_radius + self.has_coat * clothes.uniform(0, 0.02)
        centre = translate_point(self.neck_base, self.thorax, -0.004, 0, 0.005)
        add(centre, self.thorax, collar + 0.008, collar + body.uniform(0.015, 0.04), 0.028)
        has_hood = self.has_coat * clothes.bernoulli(0.35)
        add(translate_point(self.neck_base, self.thorax, -0.05), self.thorax, 0.035, 0.06, 0.045, has_hood)

        pitch = gait.normal(3, 6) + walk.normal(0, 4) + self.draw_drift(2)
        head = rotate_frame(z=walk.normal(0, 7) + self.draw_drift(7), x=gait.normal(0, 2), y=pitch)
        base, scale = translate_point(self.neck_base, neck, z=neck_length), body.normal(1.07, 0.05)
        skull = translate_point(base, head, 0.004, 0, 0.07 * scale)
        hair = body.uniform(0, 0.01) + clothes.normal(0, 0.0015)
        depth, width = body.normal(0.055, 0.003) * scale + hair, body.normal(0.045, 0.002) * scale + hair
        add(skull, head, depth, width, 0.052 * scale + hair / 2)
        jaw = translate_point(base, head, 0.024, 0, 0.032 * scale)
        add(jaw, head, 0.037 * scale, 0.039 * scale * (self.fat / 2).exp(), 0.047)
        hair_length, has_long_hair = body.uniform(0.03, 0.09), self.female * body.bernoulli(0.75)
        is_loose = (body.uniform() + clothes.normal(0, 0.12) < 0.6).float()
        centre = translate_point(skull, head, -0.06 + 0.036 * is_loose, 0, -0.6 * hair_length)
        add(centre, head, 0.018 + 0.022 * is_loose, 0.018 + 0.036 * is_loose, hair_length, has_long_hair)
        add(translate_point(skull, head, 0.035, 0, 0.02), head, 0.062, 0.045, 0.013, clothes.bernoulli(0.07))  # a cap

    def add_limb(self, joint: Tensor, frame: Tensor, length: Tensor, radii: Tensor, *axial_radii: float) -> Tensor:
        """Add a chain of ellipsoids with the (B, N) `radii`, downwards from `joint`. Returns the next joint."""
        for index, axial_radius in enumerate(axial_radii):
            radius, share = radii[:, index, None], 0.1 + 0.8 * index / (len(axial_radii) - 1)
            self.parts.add(translate_point(joint, frame, z=-share * length), frame, 1.03 * radius, radius, axial_radius)
        return translate_point(joint, frame, z=-length)

    def add_legs(self) -> list[Tensor]:
        """Returns the positions of both knees."""
        body, gait, clothes, table, fat = self.body, self.gait, self.clothes, self.make_table, self.fat
        thigh_angles = self.draw_joint_angles(_THIGH, 1.5, self.amplitude)
        knee_angles = self.draw_joint_angles(_KNEE, 2.4, self.amplitude.sqrt())
        ankle_angles = self.draw_joint_angles(_ANKLE, 2.0, self.amplitude)
        leg_length, thigh_share = body.normal(0.478, 0.016), body.normal(0.505, 0.014)
        hip_width = body.normal(0.049, 0.003) + 0.003 * self.female + 0.03 * fat
        adduction, circumduction = gait.normal(2.7, 1.2) - 8 * fat, gait.normal(0, 0.9, 4)
        varus, toe_out, hip_rotation = body.normal(0, 2.2), gait.normal(7, 6), gait.normal(0, 4.5)
        growth = fat * table(1.1, 1.1, 1.1, 1, 0.8, 0.8, 0.9, 0.8, 0.6, 0.4) + body.normal(0, 0.05)
        radii = table(54, 51, 46, 40, 35, 34, 36, 32, 25, 21) / 1000 * (growth + body.normal(0, 0.03, 10)).exp()
        taper = torch.linspace(0, 1, 10, device=radii.device) ** 0.6
        trousers = torch.lerp(radii[:, :1] + clothes.uniform(0, 0.008), clothes.uniform(0.018, 0.05), taper)
        radii = torch.maximum(radii + 0.002, trousers * (1 - self.has_skirt))
        foot_length = body.normal(0.152, 0.006) - 0.005 * self.female + clothes.normal(0.004, 0.005)
        shoe_bulk = clothes.uniform(0.95, 1.45)
        heel_angle = clothes.uniform(0, 4) + 8 * self.female * clothes.bernoulli(0.15)
        knees = []
        for side, sign in enumerate((1, -1)):
            phase = self.phase + side / 2
            roll = self.draw_drift(0.5) - sign * (adduction + _evaluate_harmonics(circumduction, phase)) - self.sway
            thigh = rotate_frame(x=roll, y=-thigh_angles[side], z=sign * hip_rotation)
            shank = rotate_frame(thigh, y=F.softplus(knee_angles[side] + 3, 0.4) - 3, x=-sign * varus)
            foot = rotate_frame(shank, z=sign * (toe_out + gait.normal(0, 2)), y=heel_angle - ankle_angles[side])
            hip = translate_point(self.root, self.pelvis, y=sign * hip_width)
            knee = self.add_limb(hip, thigh, leg_length * thigh_share, radii[:, :5], 0.07, 0.085, 0.085, 0.08, 0.055)
            shank_length = leg_length * (1 - thigh_share)
            ankle = self.add_limb(knee, shank, shank_length, radii[:, 5:], 0.055, 0.08, 0.085, 0.075, 0.045)
            self.add_foot(ankle, foot, foot_length, shoe_bulk, phase)
            knees.append(knee)
        return knees

    def add_foot(self, ankle: Tensor, foot: Tensor, length: Tensor, bulk: Tensor, phase: Tensor) -> None:
        add, push_off = self.parts.add, torch.exp(8 * (torch.cos(math.tau * (phase - 0.55)) - 1))
        toe, ball = rotate_frame(foot, y=-32 * push_off), translate_point(ankle, foot, 0.5 * length, 0, -0.03)
        add(translate_point(ankle, foot, -0.03 * length, 0, -0.017), foot, 0.031 * bulk, 0.022 * bulk, 0.029)
        add(translate_point(ankle, foot, 0.26 * length, 0, -0.023), foot, 0.4 * length, 0.026 * bulk, 0.022 * bulk)
        add(translate_point(ball, toe, 0.06 * length), toe, 0.22 * length, 0.026 * bulk, 0.015 * bulk)

    def add_hem(self, knees: list[Tensor]) -> None:
        """Add the part of a coat or skirt that hangs below the hips, which the knees push outwards."""
        coat, skirt = self.clothes.uniform(0.2, 1) ** 2, self.clothes.uniform(0.55, 1.3)  # in thigh lengths
        hem = torch.maximum(self.has_coat * coat, self.has_skirt * skirt)
        centre, spread = (knees[0] + knees[1]) / 2, (knees[0] - knees[1])[..., 0].abs() / 2
        for share in (0.3, 0.62, 0.9):
            reach = share * hem
            depth = torch.maximum(self.depths[:, 1:2], 0.9 * spread * reach + 0.048)
            width, height = self.widths[:, 1:2] + 0.008 * reach, 0.085 - 0.05 * share
            self.parts.add(centre * reach[..., None], self.pelvis, depth, width, height, (hem > 0).float())

    def add_arms(self) -> None:
        body, gait, clothes, table, fat = self.body, self.gait, self.clothes, self.make_table, self.fat
        shoulder_width = body.normal(0.098, 0.005) - 0.01 * self.female + 0.04 * fat
        scale, shoulder_drop = body.normal(1, 0.03), body.normal(0.035, 0.007)
        radii = (
            table(30, 30, 28, 26, 26, 25, 21, 18) / 1000 * (1.2 * fat + body.normal(-0.08 * self.female, 0.05)).exp()
        )
        radii = radii + self.looseness * table(0.5, 0.6, 0.7, 0.7, 0.7, 0.7, 0.8, 0.8)
        swing_size, asymmetry = 12 * gait.normal(0, 0.42).exp() * self.speed, gait.normal(0, 0.25)
        swing_mean, swing_lag, swing_plane = gait.normal(-5, 4), gait.normal(0.5, 0.035), gait.normal(5, 8)
        elbow_mean, elbow_size, elbow_lag = gait.normal(23, 7), 9 * gait.normal(0, 0.45).exp(), gait.normal(0.02, 0.04)
        abduction, twist = gait.normal(6.5, 2) + 22 * fat + 70 * self.looseness, gait.normal(15, 12)
        bag_side, has_hand_bag, has_shoulder_bag, has_pockets, has_phone = map(
            clothes.bernoulli, (0.5, 0.09, 0.12, 0.06, 0.06)
        )
        for side, sign in enumerate((1, -1)):
            is_bag_side = (bag_side == side).float()
            is_raised = is_bag_side * torch.maximum(has_phone, has_shoulder_bag * clothes.bernoulli(0.5))
            holds_bag = is_bag_side * has_hand_bag * (1 - is_raised)
            size = (1 - 0.85 * has_pockets) * (1 - 0.6 * holds_bag) * (1 - 0.9 * is_raised)
            size = size * self.walk.normal(sign * asymmetry, 0.15).exp()
            angle = math.tau * (self.phase + side / 2 - swing_lag)
            flexion = gait.normal(swing_mean, 1.5) + swing_size * size * angle.cos() + self.draw_drift(1.2)
            bend = (angle - math.tau * elbow_lag).cos() + 0.25 * (2 * angle).cos()
            bend = (gait.normal(elbow_mean, 2.5) + elbow_size * size * bend).clamp_min(2) + self.draw_drift(2)
            upper = rotate_frame(
                self.thorax, x=sign * gait.normal(abduction), z=-sign * swing_plane, y=10 * has_pockets - flexion
            )
            upper = rotate_frame(upper, z=-sign * twist)
            lower = rotate_frame(upper, y=-(bend + 25 * has_pockets + is_raised * clothes.uniform(55, 100)))
            joint = translate_point(self.neck_base, self.thorax, self.kyphosis, sign * shoulder_width, -shoulder_drop)
            joint = self.add_limb(joint, upper, 0.17 * scale, radii[:, :4], 0.04, 0.065, 0.065, 0.045)
            wrist = self.add_limb(joint, lower, 0.148 * scale, radii[:, 4:], 0.04, 0.065, 0.065, 0.045)
            self.parts.add(translate_point(wrist, lower, z=-0.035), lower, 0.022, 0.016, 0.045)
            self.add_bags(wrist, sign, holds_bag, is_bag_side * has_shoulder_bag)

    def add_bags(self, wrist: Tensor, sign: int, has_hand_bag: Value, has_shoulder_bag: Value) -> None:
        clothes, size = self.clothes, self.clothes.uniform(0.05, 0.1)
        in_hand = translate_point(wrist, self.trunk, 0, sign * 0.01, -0.05 - size)
        self.parts.add(in_hand, self.thorax, size, 0.035, size, has_hand_bag)
        x, z = clothes.uniform(-0.08, 0.03), clothes.uniform(0, 0.12)
        at_hip = translate_point(self.root, self.pelvis, x, sign * 0.12, z)
        self.parts.add(at_hip, self.pelvis, size, 0.04, 0.07, has_shoulder_bag)

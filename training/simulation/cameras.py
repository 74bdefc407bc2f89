"""Simulated cameras and segmenters. A *condition* is one row of latents: walks with equal rows share both.

A camera gives coverage from 0 to 1 on a canvas, with the body about `HEIGHT` pixels tall. A segmenter turns that into a
level set, which is positive inside its mask. Alignment resamples the level set, so outlines keep sub-pixel positions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.model.silhouette.walk import MODEL_FPS
from gaitdef.training.simulation.kinematics import RandomParameters, rotate_frame

_ROWS, _COLUMNS = 76, 56  # of the canvas
_FOOT_ROW = (_ROWS + HEIGHT) / 2
_ZOOM = 2  # ellipses are drawn at this multiple of the canvas's resolution
_PART_ROWS = 32  # drawn rows that one ellipse may span
_NOISE_GRIDS = (19, 14), (38, 28)  # rows and columns of a segmenter's coarse and fine errors
_CAMERA_LATENTS = 32  # a condition's first columns are the camera's, and the rest the segmenter's


def film_ellipsoids(ellipsoids: Tensor, condition: Tensor, raised_share: float) -> Tensor:
    """Returns the (B, T, rows, columns) coverage of `ellipsoids`, seen in perspective from each `condition`."""
    camera, walk = RandomParameters(condition[:, :_CAMERA_LATENTS]), RandomParameters(torch.randn_like(condition))
    frame_count = ellipsoids.shape[1]
    seconds = (torch.arange(frame_count, device=condition.device)[None] - frame_count / 2) / MODEL_FPS
    # Sites aim most cameras across a path, so many of the headings are near a side view.
    heading = torch.where(
        camera.bernoulli(0.4) > 0, camera.normal(180 * camera.bernoulli(0.5), 20), camera.uniform(0, 360)
    )
    turn_rate = camera.normal(0, 7) + camera.bernoulli(0.12) * camera.normal(0, 35)
    pitch = camera.uniform(-2, 10) + camera.bernoulli(raised_share) * camera.uniform(0, 30)
    roll, inverse_distance = camera.normal(0, 1.5) * (1 + pitch / 20), camera.uniform(0.1, 0.42)[..., None]
    view = rotate_frame(y=roll, x=pitch, z=heading + walk.normal(0, 4) + turn_rate * seconds)
    across, depth, up = (view @ ellipsoids.flatten(3)).view(ellipsoids.shape).unbind(2)  # each (B, T, 4, K)
    scale = 1 / (1 + depth[:, :, 3:] * inverse_distance[..., None])
    across, down = across * scale, -up * scale
    xx, xy, yy = ((a[:, :, :3] * b[:, :, :3]).sum(2) for a, b in ((across, across), (across, down), (down, down)))
    x, y = across[:, :, 3], down[:, :, 3]
    top = torch.where(yy > 0, y - yy.sqrt(), torch.inf).amin(-1, keepdim=True)
    bottom = torch.where(yy > 0, y + yy.sqrt(), -torch.inf).amax(-1, keepdim=True)
    zoom = _ZOOM * HEIGHT / (bottom - top)
    jitter = torch.rand(2, *zoom.shape, device=zoom.device)  # a body lies anywhere within a pixel
    x, y = x * zoom + _ZOOM * _COLUMNS / 2 + jitter[0], (y - bottom) * zoom + _ZOOM * _FOOT_ROW + jitter[1] - 0.5
    ellipses = (values.flatten(0, 1)[..., None] for values in (x, y, xx * zoom**2, xy * zoom**2, yy * zoom**2))
    return torch.unflatten(_draw_ellipses(*ellipses), 0, (-1, frame_count))


def _draw_ellipses(x: Tensor, y: Tensor, xx: Tensor, xy: Tensor, yy: Tensor) -> Tensor:
    """Rasterise the union of ellipses with (N, K, 1) centres and covariances, as one span for each of their rows."""
    row_count, line_length = _ZOOM * _ROWS, _ZOOM * _COLUMNS
    rows = (y.round() - _PART_ROWS // 2).clamp(0, row_count - _PART_ROWS) + torch.arange(_PART_ROWS, device=x.device)
    dy, yy = rows + (0.5 - y), yy + 1e-6
    middle, half_width = x + xy / yy * dy, ((1 - dy * dy / yy).relu_() * (xx - xy * xy / yy).relu()).sqrt_()
    edges = x.new_zeros(len(x), row_count * line_length, dtype=torch.int8)
    for sign in (1, -1):
        index = (middle - sign * half_width).round_().clamp_(0, line_length - 1).add_(rows, alpha=line_length)
        index = index.flatten(1).long()
        edges.scatter_add_(1, index, edges.new_full((1, 1), sign).expand_as(index))
    inside = edges.cumsum_(1).clamp_max_(1).view(len(x), _ROWS, _ZOOM, line_length)
    pairs = inside[:, :, 0] + inside[:, :, 1]
    return (pairs[..., 0::2] + pairs[..., 1::2]) / _ZOOM**2


def film_masks(masks: Tensor, condition: Tensor, raised_share: float) -> Tensor:
    """Returns the coverage of (B, T, 64, 44) aligned `masks`, taken as a plane that a raised camera looks down on."""
    camera = RandomParameters(condition[:, :_CAMERA_LATENTS, None])
    is_raised = camera.bernoulli(raised_share)
    pitch, distance = torch.deg2rad(camera.uniform(5, 30) * is_raised), camera.uniform(2, 6) * HEIGHT
    lean, slope = camera.normal(0, 0.025), camera.normal(0, 0.08) * is_raised
    u = torch.arange(_COLUMNS, device=masks.device) - _COLUMNS / 2 + torch.rand_like(lean)
    v = torch.arange(_ROWS, device=masks.device)[:, None] - _ROWS / 2 + torch.rand_like(lean) - slope * u
    v = v * pitch.cos()  # keeps the foreshortened body about `HEIGHT` pixels tall
    y = v / (pitch.cos() - v * pitch.sin() / distance)
    x = (u * pitch.cos() - lean * v) * (1 + y * pitch.sin() / distance) * camera.normal(1, 0.025)
    return F.grid_sample(masks, torch.stack([2 * x / WIDTH, 2 * y / HEIGHT], -1), align_corners=False)


def _make_blur(size: int, sigma: Tensor) -> Tensor:
    """(B, 1, size, size) matrices that blur one axis by the Gaussian of (B, 1, 1, 1) `sigma`."""
    index = torch.arange(size, device=sigma.device)
    return (-(((index[:, None] - index) / sigma) ** 2) / 2).clamp_min(-30).softmax(-1)


def _upsample_grid(grid: Tensor) -> Tensor:
    """Bilinear upsampling of (..., rows, columns) to the canvas, as matrix products, which are faster on a CPU."""
    left, right = (
        F.interpolate(torch.eye(size, device=grid.device)[None], output_size, mode="linear")[0]
        for size, output_size in zip(grid.shape[-2:], (_ROWS, _COLUMNS), strict=True)
    )
    return left.T @ (grid @ right)


def segment_coverage(coverage: Tensor, condition: Tensor, learned_share: float) -> Tensor:
    """Returns the level set of each `condition`'s segmenter: a learned one, or else background subtraction."""
    segmenter = RandomParameters(condition[:, _CAMERA_LATENTS:, None, None])
    batch_size, frame_count = coverage.shape[:2]
    rows = torch.arange(_ROWS, device=coverage.device)[:, None]
    columns = torch.arange(_COLUMNS, device=coverage.device) - _COLUMNS / 2

    def draw_noise(std: Tensor, *shape: int) -> Tensor:
        return _upsample_grid(std * torch.randn(batch_size, *shape, device=coverage.device))

    def draw_band(centre: Tensor, half_height: Tensor) -> Tensor:
        return ((half_height - (rows - centre).abs()) / 3).clamp(0, 1)

    is_learned, severity = segmenter.bernoulli(learned_share), segmenter.uniform(0.15, 1)
    shadow_x = (columns - segmenter.normal(0, 7)) / segmenter.uniform(5, 17)
    shadow_y = (rows - _FOOT_ROW + 0.5) / segmenter.uniform(1, 3)
    has_shadow = segmenter.bernoulli(0.2) * (1 - is_learned)
    coverage = torch.maximum(coverage, (3 * (1 - shadow_x**2 - shadow_y**2)).clamp(0, 1) * has_shadow)

    # Background subtraction loses clothes that match the ground, most often on the legs. How much depends on the walk.
    has_dropout = segmenter.bernoulli(0.35) * (1 - is_learned)
    is_on_legs = segmenter.bernoulli(0.65) > 0
    centre = _FOOT_ROW - torch.where(is_on_legs, segmenter.uniform(8, 20), segmenter.uniform(20, 58))
    loss = (draw_noise(0.25 * has_dropout, 1, 6, 4) + segmenter.uniform(0.2, 0.8)) * has_dropout
    loss = loss * draw_band(centre, segmenter.uniform(3, 12))
    # A noisy sensor, such as a thermal one, leaves small holes all over the body.
    is_speckled = segmenter.bernoulli(0.3) * (1 - is_learned)
    loss = loss + is_speckled * (segmenter.uniform(0, 0.25) + draw_noise(0.15 * is_speckled, 1, 19, 14))
    selected = (has_dropout + is_speckled).flatten().nonzero()[:, 0]
    coarse, fine = (torch.randn(len(selected), frame_count, *size, device=loss.device) for size in _NOISE_GRIDS)
    noise = _upsample_grid(0.25 * coarse) + _upsample_grid(0.35 * fine * is_speckled[selected])
    coverage[selected] *= 1 - (4 * (loss[selected] + noise * (loss[selected] > 0)) - 1.5).clamp_(0, 1)
    # A wall or the edge of the picture hides the feet, or the head.
    hidden_feet = segmenter.bernoulli(0.04) * segmenter.uniform(3, 17)
    hidden_head = segmenter.bernoulli(0.02) * segmenter.uniform(2, 10)
    is_visible = ((rows < _FOOT_ROW - hidden_feet) | (hidden_feet == 0)) & (
        (rows > _FOOT_ROW - HEIGHT + hidden_head) | (hidden_head == 0)
    )

    sigma = 0.4 + severity * (0.4 + 0.9 * is_learned - 0.3 * is_speckled)
    blurred = _make_blur(_ROWS, sigma) @ (coverage * is_visible) @ _make_blur(_COLUMNS, sigma).mT
    # The threshold has a part for the segmenter, a part for the walk, and parts that change with each frame.
    threshold = 0.5 + severity * (segmenter.normal(0, 0.15) + 0.05 * is_learned)
    threshold = threshold + _upsample_grid((0.07 * severity * segmenter.normal(count=40)).view(-1, 1, 8, 5))
    threshold = threshold + draw_noise(0.05 * severity, 1, 10, 8)
    threshold = threshold + draw_noise(segmenter.uniform(0.02, 0.2) * severity, frame_count, 12, 9)
    roughness = segmenter.uniform(0.05, 0.3) * severity * (1 - 0.8 * is_learned)
    threshold += draw_noise(roughness + 0.15 * is_speckled, frame_count, *_NOISE_GRIDS[1])
    return blurred.sub_(threshold.clamp_(0.12, 0.85))


def align_levels(levels: Tensor) -> Tensor:
    """Returns the (B, T, 64, 44) boolean masks of `levels`, scaled to full height and centred as the service does."""
    frames = levels.flatten(0, 1)
    # Find the top and bottom where the highest level of each row crosses zero, by linear interpolation.
    peaks, ends = F.pad(frames.amax(2).float(), (1, 1), value=-1.0), []
    for ordered in (peaks, peaks.flip(1)):
        first = (ordered > 0).byte().argmax(1, keepdim=True).clamp_min(1)
        inside, outside = ordered.gather(1, first), ordered.gather(1, first - 1)
        ends.append(first - 0.5 - (inside / (inside - outside)).nan_to_num().clamp(0, 1) + 0.2)
    step = (_ROWS - ends[1] - ends[0]) / HEIGHT
    mass = frames.sign().relu_().sum(1).float().cumsum(1)
    centre = (mass < mass[:, -1:] / 2).sum(1, keepdim=True) + 0.5
    left = centre - (WIDTH / 2 + torch.rand_like(step)) * step

    def make_resampler(start: Tensor, output_size: int, input_size: int) -> Tensor:
        positions = (start + step * (torch.arange(output_size, device=step.device) + 0.5) - 0.5)[..., None]
        return (positions - torch.arange(input_size, device=step.device)).abs_().neg_().add_(1).relu_()

    aligned = make_resampler(ends[0], HEIGHT, _ROWS) @ (frames @ make_resampler(left, WIDTH, _COLUMNS).mT)
    return torch.unflatten(aligned > 0, 0, levels.shape[:2])

"""Draw batches from walks held on the training device. Drawing never synchronises the host with a GPU."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaitdef.model.features.field import compute_displacements, sample_contour_points
from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.model.silhouette.transforms import face_left
from gaitdef.training.data.corpus import Corpus, DataError, PackedWalks, TrainingData
from gaitdef.training.recipe import Batch, Recipe

KNOTS = 9  # the number of rows, from head to foot, at which a variant's proportions are set
PAIRS_PER_CHUNK = 32_768


class Frames(NamedTuple):
    """The frames of all walks, concatenated."""

    masks: Tensor  # (F, 64 * 44 / 8) uint8, one bit for each pixel
    points: Tensor  # (F, P, 2) uint8
    moves: Tensor  # (F, P, 2) float16, each point's move to the next frame; zero in a walk's last frame
    lengths: Tensor  # (walks,)


class SampledBatch(NamedTuple):
    masks: Tensor  # (B, T, 64, 44)
    points: Tensor  # (B, T - 1, P, 2)
    moves: Tensor  # (B, T - 1, P, 2)
    classes: Tensor  # (B,), each person's walks together
    heights: Tensor  # (B, KNOTS) the variant's shift of each knot, in pixels
    widths: Tensor  # (B, KNOTS) the logarithm of the variant's width factor at each knot


def load_frames(data: TrainingData, recipe: Recipe, device: torch.device) -> Frames:
    """Load the walks onto the device. If the network reads the deformation field, register consecutive frames."""
    walks = PackedWalks(face_left(walk) if recipe.face_left else walk for corpus in data for walk in corpus.walks)
    masks = torch.from_numpy(np.concatenate(walks.bits)).to(device)
    lengths = torch.tensor([len(bits) for bits in walks.bits], device=device)
    if "deformation" not in recipe.network.streams:
        points = masks.new_empty(len(masks), 0, 2)
        return Frames(masks, points, points.half(), lengths)
    schedule = recipe.registration
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        outlines = pool.map(lambda index: sample_contour_points(walks[index], schedule.points), range(len(walks)))
        points = torch.from_numpy(np.concatenate(list(outlines))).to(device)
    pairs = zip(points.split(PAIRS_PER_CHUNK), points.roll(-1, 0).split(PAIRS_PER_CHUNK), strict=True)
    moves = torch.cat([compute_displacements(source, target, schedule).nan_to_num().half() for source, target in pairs])
    moves[lengths.cumsum(0) - 1] = 0
    return Frames(masks, points, moves, lengths)


def weigh_walks(corpus: Corpus, batch: Batch) -> NDArray[np.float64]:
    """Each walk's sampling weight, from `batch.favour` and `batch.views`."""
    return np.array([
        np.prod([weight for prefix, weight in batch.favour.items() if label.condition.startswith(prefix)])
        * batch.views.get(label.view, 1)
        for label in corpus.labels
    ])  # fmt: skip


class WalkSampler:
    """Chooses the people of a batch and a walk for each of its rows. Walks are indexed through all of `data`, in order.

    The classes are each real person's variants, and then the synthetic people.
    """

    def __init__(self, data: TrainingData, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, batch = recipe, device, recipe.batch
        self.real_count = len(data.real.people)
        self.variant_count = self.real_count * recipe.variants.count
        self.class_count = self.variant_count + len(data.synthetic.people)
        if self.real_count < batch.people - batch.synthetic:
            raise DataError(
                f"A batch takes {batch.people - batch.synthetic} people and the data has {self.real_count}. "
                "Add people, or lower batch.people with --set."
            )
        # Divide the interval from n to n + 1 among person n's walks, in proportion to their weights. One `searchsorted`
        # then draws a weighted walk for every person in a batch, and equal quantiles give equal cameras.
        simulated = batch.simulated if data.copies.labels else 0
        people, shares = [], []
        for corpus, total, first_person in zip(
            data, (1 - simulated, simulated, 1), (0, 0, self.real_count), strict=True
        ):
            person = np.searchsorted(corpus.people, [label.person for label in corpus.labels]).astype(np.intp)
            weight = weigh_walks(corpus, batch) if corpus is data.real else np.ones(len(person))
            people.append(first_person + person)
            shares.append(total * weight / np.bincount(person, weight)[person])
        order = np.argsort(np.concatenate(people), kind="stable")
        self.order = torch.from_numpy(order).to(device)
        self.edges = torch.from_numpy(np.concatenate(shares)[order].cumsum()[:-1]).to(device)

    def draw_classes(self) -> Tensor:
        """(B,): real people, and then synthetic people of one group, each repeated `batch.walks` times."""
        batch, synthetic = self.recipe.batch, self.recipe.synthetic
        classes = torch.rand(self.variant_count, device=self.device).topk(batch.people - batch.synthetic).indices
        if batch.synthetic:
            members = torch.rand(synthetic.people, device=self.device).topk(batch.synthetic).indices
            group = torch.randint(synthetic.groups, (1,), device=self.device)
            classes = torch.cat([classes, self.variant_count + group * synthetic.people + members])
        return classes[:, None].expand(-1, batch.walks).flatten()

    def draw_walks(self, classes: Tensor) -> Tensor:
        """(B,): the index of a random walk of each class. With the odds `batch.shared`, a column shares its camera."""
        batch = self.recipe.batch
        quantiles = torch.rand(batch.people, batch.walks, device=self.device)
        quantiles = torch.where(torch.rand_like(quantiles[:1]) < batch.shared, quantiles[:1], quantiles)
        synthetic_people = classes - self.variant_count + self.real_count
        people = torch.where(classes < self.variant_count, classes % max(self.real_count, 1), synthetic_people)
        return self.order[torch.searchsorted(self.edges, people + quantiles.flatten().double().clamp(1e-6, 1 - 1e-6))]


class Sampler(WalkSampler):
    """Draws the frames of each chosen walk, and the proportions of each chosen variant."""

    def __init__(self, data: TrainingData, recipe: Recipe, device: torch.device) -> None:
        super().__init__(data, recipe, device)
        self.frames = load_frames(data, recipe, device)
        self.starts = self.frames.lengths.cumsum(0) - self.frames.lengths
        self.pixels = torch.from_numpy(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1)).float().to(device)
        changes = torch.randn(self.class_count, 2 * KNOTS + 2, generator=torch.Generator().manual_seed(recipe.seed))
        changes[: self.real_count] = changes[self.variant_count :] = 0
        heights, widths, build, pace = changes.clamp(-2, 2).to(device).split([KNOTS, KNOTS, 1, 1], 1)
        self.heights = heights * recipe.variants.heights
        self.heights[:, [0, -1]] = 0  # alignment fixes the top and bottom rows
        self.widths = (widths + build) * recipe.variants.widths
        self.pace = (pace[:, 0] * recipe.variants.pace).exp()

    def draw_batch(self) -> SampledBatch:
        batch, augment, classes = self.recipe.batch, self.recipe.augment, self.draw_classes()
        skip, short, span, turn, turn_time = torch.rand(5, len(classes), device=self.device)
        pace = (self.pace[classes] * torch.where(skip < augment.skip, 2, 1))[:, None]
        loop = torch.where(short < augment.short, (0.4 + 0.4 * span) * batch.frames, batch.frames).long()[:, None]
        steps = torch.arange(batch.frames, device=self.device)
        offsets = steps % loop * pace
        turned = (turn < augment.turn)[:, None] & (steps > (0.3 + 0.4 * turn_time[:, None]) * batch.frames)
        frames = torch.where(turned, self._draw_frames(classes, offsets), self._draw_frames(classes, offsets))
        return SampledBatch(
            self.pixels.index_select(0, self.frames.masks[frames].flatten().int()).view(*frames.shape, HEIGHT, WIDTH),
            self.frames.points[frames[:, :-1]].float(),
            self.frames.moves[frames[:, :-1]].float() * pace[..., None, None],
            classes,
            self.heights[classes],
            self.widths[classes],
        )

    def _draw_frames(self, classes: Tensor, offsets: Tensor) -> Tensor:
        """The (B, T) indices of the frames at `offsets` from a random start, in a random walk of each class."""
        walks = self.draw_walks(classes)
        lengths = self.frames.lengths[walks, None]
        first = torch.rand_like(offsets[:, :1]) * (lengths - offsets.amax(1, keepdim=True)).clamp_min(0)
        frames: Tensor = self.starts[walks, None] + (first + offsets).long() % lengths
        return frames

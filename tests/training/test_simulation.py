"""Synthetic walkers, simulated cameras, and batches that share them."""

import numpy as np
import pytest
import torch

from gaitdef.model.features.descriptors import estimate_stride_frames
from gaitdef.model.silhouette.align import is_aligned
from gaitdef.model.silhouette.reading import read_array_walk
from gaitdef.training.data.corpus import Corpus, Label, TrainingData
from gaitdef.training.fit.losses import compute_verification_loss
from gaitdef.training.fit.sampler import WalkSampler
from gaitdef.training.recipe import Cameras, Synthetic, load_recipe
from gaitdef.training.simulation.corpora import Simulator, resample_walk

CPU = torch.device("cpu")
SMALL = Synthetic(groups=2, people=3, cameras=2)


def make_simulator(seed=0, frame_count=6, **cameras):
    return Simulator(Cameras(**cameras), frame_count, (seed,), CPU)


def compute_overlap(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.fixture(scope="module")
def walkers():
    return make_simulator(frame_count=50, smooth=1, slow=0).film_synthetic(SMALL)


def test_the_service_accepts_synthetic_walks_and_finds_their_stride(walkers):
    assert (len(walkers.people), len(walkers.walks)) == (6, 12)
    for masks in walkers.walks:
        assert is_aligned(255 * masks)
        assert read_array_walk(masks).frames_used > 40
    assert sum(estimate_stride_frames(masks) is not None for masks in walkers.walks) >= 10


def test_walks_depend_only_on_the_seed_and_leave_the_global_generator_unchanged():
    state = torch.get_rng_state()
    first, again, other = (np.stack(make_simulator(seed).film_synthetic(SMALL).walks) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_simulated_camera_films_the_same_view_of_every_real_person(walkers):
    real = Corpus([Label(person, "nm", view) for person in "ab" for view in "xyz"], [walkers.walks[0]] * 6)
    copies = make_simulator(frame_count=50).film_real(real, np.array([1.0, 1, 0] * 2), 6)
    assert [label.person for label in copies.labels] == ["a", "b"] * 6
    views = [label.view for label in copies.labels]
    assert views[::2] == views[1::2] and set(views) == {"x", "y"}
    assert 0.6 < np.median([compute_overlap(masks, walkers.walks[0]) for masks in copies.walks]) < 0.97


def test_a_slow_camera_keeps_its_own_frames_and_interpolates_the_rest(walkers):
    masks = walkers.walks[0]
    slow = resample_walk(masks, 5)
    assert np.array_equal(slow[::5], masks[::5]) and not np.array_equal(slow[2], masks[2])
    assert compute_overlap(slow, masks) > 0.7


@pytest.mark.parametrize("shared", [0, 1])
def test_people_in_a_batch_share_cameras_when_asked(walkers, shared):
    real = Corpus([Label(person, "nm", view) for person in "abc" for view in "xyz"], [])
    copies = Corpus([Label(person, "nm", f"copy-{camera}") for camera in range(4) for person in "abc"], [])
    settings = f"batch={{people=5, synthetic=2, walks=16, simulated=0.5, shared={shared}}}"
    recipe = load_recipe("profile", [settings, "synthetic={groups=2, people=3, cameras=2}"])
    data = TrainingData(real, copies, walkers)
    torch.manual_seed(0)
    sampler = WalkSampler(data, recipe, CPU)
    labels = np.array([label for corpus in data for label in corpus.labels])
    people, _, views = labels[sampler.draw_walks(sampler.draw_classes())].T.reshape(3, 5, 16)
    assert (people == people[:, :1]).all()
    assert [person.startswith("synthetic") for person in people[:, 0]] == [False] * 3 + [True] * 2
    assert {view.startswith("copy") for view in views[:3].flat} == {False, True}
    assert [(rows == rows[0]).all() for rows in (views[:3], views[3:])] == [shared, shared]


def test_the_verification_loss_asks_for_one_threshold():
    def compute_loss(*degrees):
        angles = torch.deg2rad(torch.tensor(degrees, dtype=torch.float32))
        return compute_verification_loss(torch.stack([angles.cos(), angles.sin()], -1)[:, None], torch.ones(1), 2)

    # In both, each walk is nearest to its own person. In the second, the first pair is wider than the others' gap.
    assert compute_loss(0, 5, 120, 125, 240, 245) < 0.01
    assert compute_loss(0, 60, 180, 185, 205, 210) > 1

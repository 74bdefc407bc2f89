import numpy as np
import pytest
import torch

from gaitdef.model import synthetic
from gaitdef.model.network.layers import GaitDef
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.training.data.corpus import Corpus, DataError, Label, TrainingData
from gaitdef.training.fit.augment import apply_to_fraction, augment_batch, blur_masks
from gaitdef.training.fit.losses import compute_triplet_loss
from gaitdef.training.fit.sampler import Sampler
from gaitdef.training.fit.trainer import Muon, compute_learning_rate
from gaitdef.training.postprocess.whiten import find_nuisances, whiten_head
from gaitdef.training.recipe import Loss, Nuisance, load_recipe

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def corpus():
    labels = [Label(person, condition, "") for condition in ("nm", "cl") for person in "abc"]
    return Corpus(
        labels, [convert_masks_to_walk(synthetic.render_walk(n, frames=5 + 2 * n)).clip().masks for n in range(6)]
    )


def sampler_of(corpus, name, *settings):
    torch.manual_seed(0)
    recipe = load_recipe(name, ["batch.people=3", "batch.frames=8", 'schedule="short"', *settings])
    return Sampler(TrainingData(corpus, Corpus([], []), Corpus([], [])), recipe, CPU)


def test_the_papers_recipe_is_the_papers():
    recipe = load_recipe("paper")
    assert (recipe.batch.people, recipe.batch.walks, recipe.batch.frames, recipe.iterations) == (8, 8, 30, 100_000)
    assert (recipe.optimiser.kind, recipe.loss.margin, recipe.loss.squared) == ("adam", 0.2, True)
    assert {compute_learning_rate(recipe.optimiser, step, step / 100_000) for step in (0, 50_000, 99_999)} == {1e-4}
    assert not any(recipe.augment.model_dump().values())


def test_the_rate_warms_up_holds_and_falls():
    optimiser = load_recipe("starter").optimiser
    rates = [compute_learning_rate(optimiser, step, step / 1000) for step in (0, 100, 250, 625, 1000)]
    assert rates == pytest.approx([2e-3 / 101, 2e-3, 2e-3, 1e-3, 0])


@pytest.mark.parametrize(
    "setting",
    [
        "network.silhouette.enabled=false",
        "network.deformation.enabled=false",
        'network.silhouette.without=["whole"]',
        'network.silhouette.without=["difference"]',
        'network.silhouette.without=["context", "context_time"]',
        'network.deformation.without=["small"]',
        'network.deformation.without=["medium", "large"]',
    ],
)
def test_each_ablation_is_a_smaller_network_that_runs(setting):
    narrow = [f"network.{stream}.widths=[4, 4, 8, 8]" for stream in ("silhouette", "deformation")]
    whole, ablated = (GaitDef(load_recipe("paper", settings).network) for settings in (narrow, [*narrow, setting]))
    assert ablated(torch.rand(2, 7, 64, 44, 1), torch.rand(2, 6, 64, 44, 2)).shape == (2, 32, 128)
    assert sum(map(torch.numel, ablated.parameters())) < sum(map(torch.numel, whole.parameters()))


@pytest.mark.parametrize(
    ("setting", "message"),
    [("loss.margn=1", "loss.margn"), ("registration.points=500", "points"), ("preset=swift", "quotes")],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(DataError, match=message):
        load_recipe("starter", [setting])


@pytest.mark.parametrize(("squared", "average"), [(True, "all"), (False, "non-zero")])
def test_the_triplet_loss_is_that_of_three_loops(squared, average):
    points = torch.randn(9, 1, 4, generator=torch.Generator().manual_seed(0))
    distance = torch.cdist(points[:, 0], points[:, 0]) ** (1 + squared)
    triplets = [(a, p, n) for a, p, n in np.ndindex(9, 9, 9) if a != p and a // 3 == p // 3 != n // 3]
    terms = torch.stack([distance[a, p] - distance[a, n] + 0.2 for a, p, n in triplets]).relu()
    expected = terms.mean() if average == "all" else terms[terms > 0].mean()
    torch.testing.assert_close(compute_triplet_loss(points, 3, Loss(squared=squared, average=average))[0], expected)


def test_muon_steps_as_pytorchs_does():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((6, 4, 3, 1, 1), (16, 8, 1, 3, 3))]
    reference = [torch.nn.Parameter(kernel.detach().flatten(1).clone()) for kernel in ours]
    optimisers = (
        Muon(ours, torch.tensor(0.1), 0.3),
        torch.optim.Muon(reference, 0.1, 0.3, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for kernel, matrix in zip(ours, reference, strict=True):
            kernel.grad = torch.randn_like(kernel)
            matrix.grad = kernel.grad.flatten(1).clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close([kernel.flatten(1) for kernel in ours], reference, atol=0.01, rtol=0)


def test_a_batch_holds_each_persons_own_frames_in_order_and_favours_coats(corpus):
    draw = sampler_of(corpus, "paper", "batch.walks=200", "batch.favour.cl=3", "registration.points=50").draw_batch()
    assert sorted(draw.classes[::200].tolist()) == [0, 1, 2]
    assert draw.moves.shape == (600, 7, 50, 2)
    coats = 0
    for masks, person in zip(draw.masks.numpy(), draw.classes.tolist(), strict=True):
        plain, coat = (
            any((walk[np.arange(at, at + 8) % len(walk)] == masks).all() for at in range(len(walk)))
            for walk in corpus.walks[person::3]
        )
        assert plain != coat
        coats += coat
    assert coats / 600 == pytest.approx(0.75, abs=0.06)


def test_a_favoured_view_is_drawn_oftener():
    labels = [Label(person, "nm", view) for view in ("090", "000") for person in "abc"]
    walks = [np.full((8, 64, 44), label.view == "000", np.uint8) for label in labels]
    recipe = load_recipe("profile", ["batch={people=3, walks=200, frames=4}"])
    torch.manual_seed(0)
    views = Corpus(labels, walks)
    draw = Sampler(TrainingData(views, Corpus([], []), Corpus([], [])), recipe, CPU).draw_batch()
    assert float(draw.masks.mean()) == pytest.approx(2 / 3, abs=0.06)


@pytest.mark.parametrize("share", [0, 0.03, 0.3, 1])
def test_each_walk_gets_a_change_as_often_as_the_recipe_says(share):
    torch.manual_seed(0)
    batches = torch.zeros(1000, 4, 1, 1, 1)
    for masks in batches:
        apply_to_fraction(masks, share, lambda some, _: some + 1)
    assert batches.mean(0).flatten().tolist() == pytest.approx([share] * 4, abs=0.1 * (share * (1 - share)) ** 0.5)


def test_a_blur_is_a_pool():
    masks, pool = torch.rand(2, 3, 64, 44), torch.nn.functional.avg_pool2d
    torch.testing.assert_close(blur_masks(masks, 5, 7), pool(masks, (5, 7), 1, (2, 3)))
    torch.testing.assert_close(blur_masks(masks, 3, 3, times=2), pool(pool(masks, 3, 1, 1), 3, 1, 1))


def test_with_no_augmentation_masks_stay_and_a_mirror_turns_the_field(corpus):
    sampler = sampler_of(corpus, "paper")
    draw = sampler.draw_batch()
    masks, field = augment_batch(draw, sampler.recipe)
    torch.testing.assert_close(masks[..., 0], draw.masks)
    mirrored = augment_batch(draw, load_recipe("paper", ["augment.mirror=1"]))
    torch.testing.assert_close(mirrored, (masks.flip(3), field.flip(3) * torch.tensor([-1, 1])))


def test_a_warp_keeps_the_field_on_the_outline(corpus):
    settings = "augment.warp=1", "augment.torso=1", "variants={count=3, heights=1, widths=0.05}"
    sampler = sampler_of(corpus, "paper", *settings)
    masks, field = augment_batch(sampler.draw_batch(), sampler.recipe)
    nearby = torch.nn.functional.avg_pool2d(masks[:, :-1, ..., 0], 3, 1, 1)[field.any(-1)]
    assert ((nearby > 0) & (nearby < 1)).float().mean() > 0.9


def test_whitening_evens_out_a_persons_own_variation():
    torch.manual_seed(0)
    net = GaitDef(load_recipe("swift", ["network={unit=false, emphasis=[1], dim=4}"]).network).eval()
    people = torch.arange(400) % 5
    rows = [torch.rand(400, 32, stream.outputs) + torch.randn(5, 32, stream.outputs)[people] for stream in net.streams]
    returned = whiten_head(net, net.head(rows).detach(), people, 1e-6)
    after = net.head(rows).detach()
    torch.testing.assert_close(returned, after, atol=1e-3, rtol=1e-4)
    within = (after - after.view(80, 5, 64, 4).mean(0)[people]).transpose(0, 1)
    torch.testing.assert_close(within.mT @ within / 400, torch.eye(4).expand(64, 4, 4), atol=1e-2, rtol=0)
    assert after.mean(0).abs().max() < 1e-2


def test_a_shift_that_all_bad_masks_share_is_shrunk_and_people_are_not():
    torch.manual_seed(0)
    people, centres, shift = torch.arange(600) % 6, torch.randn(6, 8, 16), 3 * torch.randn(8, 16)
    clean = centres[people] + 0.3 * torch.randn(600, 8, 16)
    for damaged, low, high in ((0.25, 0.02, 0.2), (0, 0.98, 1)):
        rows = find_nuisances(clean, people, clean + shift, people, Nuisance(directions=4, damaged=damaged))
        kept = [float((x - x @ rows.T @ rows).norm() / x.norm()) for x in (shift.flatten(), centres.flatten(1))]
        assert low < kept[0] <= high and kept[1] > 0.98

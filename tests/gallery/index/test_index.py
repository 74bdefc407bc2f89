import numpy as np
import pytest

from gaitdef.gallery.index import nearest as index_module
from gaitdef.gallery.index import shortlist
from gaitdef.gallery.index.nearest import MIN_RANKED, Index
from gaitdef.gallery.index.shortlist import Shortlist
from gaitdef.gallery.index.sketch import compute_sketches, estimate_squared_distances, rotate_embeddings

SHAPE = (12, 64)


def generate_walks(counts, seed=0):
    """Synthetic embeddings: people scattered in a subspace, with each walk near its person."""
    rng = np.random.default_rng(seed)
    axes = rng.standard_normal((24, np.prod(SHAPE))) / 5
    return [
        (f"s{person}", f"w{seed}-{person}-{take}", np.float32(point @ axes).reshape(SHAPE) + noise)
        for person, (count, centre) in enumerate(zip(counts, rng.standard_normal((len(counts), 24)), strict=True))
        for take, point in enumerate(centre + 0.3 * rng.standard_normal((count, 24)))
        for noise in [np.float32(0.05 * rng.standard_normal(SHAPE))]
    ]


def search_exhaustively(walks, probe):
    nearest_by_subject = {}
    for distance, subject, walk in sorted((np.linalg.norm(e - probe, axis=1).mean(), s, w) for s, w, e in walks):
        nearest_by_subject.setdefault(subject, (walk, pytest.approx(distance, abs=1e-4)))
    return [(subject, *rest) for subject, rest in nearest_by_subject.items()]


def list_neighbours(search):
    return [(person.subject_id, person.walk_id, person.distance) for person in search.neighbours]


@pytest.fixture(params=["held", "fetched"])
def build_fitted_index(request, monkeypatch):
    """An index of a small gallery, which holds its embeddings, or of a large one, which fetches them."""
    monkeypatch.setattr(index_module, "HELD_BYTES", 0)
    monkeypatch.setattr(shortlist, "_MIN_PARALLEL_WALKS", 0 if request.param == "fetched" else 10**6)
    return lambda walks: build_index(walks, make_fetch_function(walks) if request.param == "fetched" else None)


def make_fetch_function(walks):
    stored = {walk_id: embedding for _, walk_id, embedding in walks}
    return lambda walk_ids: {walk_id: stored[walk_id] for walk_id in walk_ids if walk_id in stored}


def build_index(walks, fetch=None):
    index = Index(SHAPE, fetch)
    index.add(walks)
    index.refit_shortlist()
    return index


def test_people_rank_by_the_mean_of_strip_distances_not_by_flat_distance():
    index = Index((2, 1))
    index.add([("even", "a", np.float32([[2], [2]])), ("uneven", "b", np.float32([[0], [3]]))])
    assert list_neighbours(index.search(np.zeros((2, 1), np.float32))) == [("uneven", "b", 1.5), ("even", "a", 2)]


@pytest.mark.parametrize("counts", [[3] * 30, [2] * 600, [700] + [1] * 100], ids=["small", "large", "lopsided"])
def test_a_search_gives_the_exact_nearest_people(build_fitted_index, counts):
    walks = generate_walks(counts)
    index = build_fitted_index(walks)
    for *_, probe in walks[:: len(walks) // 10]:
        search = index.search(probe, people=1)
        assert list_neighbours(search) == search_exhaustively(walks, probe)[:MIN_RANKED]
        assert (search.people, search.walks) == (len(counts), len(walks))


@pytest.mark.parametrize("shape", [(3, 50), (64, 64), (32, 256)])
@pytest.mark.parametrize("offset", [0, 2])
def test_sketches_estimate_distances_whatever_the_embeddings_size_and_centre(shape, offset):
    rng = np.random.default_rng(0)
    probe = offset + rng.standard_normal(shape, np.float32)
    walks = np.float32([probe + noise * rng.standard_normal(shape) for noise in np.linspace(0.5, 1.5, 50)])
    rotated = rotate_embeddings(probe[None])[0]
    estimates = estimate_squared_distances(rotated, compute_sketches(walks)) + rotated @ rotated
    assert np.corrcoef(estimates, np.square(walks - probe).sum((1, 2)))[0, 1] > 0.98


def test_a_claimed_subject_always_gets_a_distance_and_an_excluded_one_is_omitted(build_fitted_index):
    walks = generate_walks([2] * 400)
    index = build_fitted_index(walks)
    subject, walk_id, probe = walks[0]
    farthest, _, distance = search_exhaustively(walks, probe)[-1]
    assert index.search(probe, claim=farthest).claimed.distance == distance
    search = index.search(index.get_embedding(walk_id), exclude=subject)
    assert list_neighbours(search) == search_exhaustively(walks, probe)[1 : MIN_RANKED + 1]
    assert (search.people, search.walks) == (399, 798)


def test_changes_during_and_after_a_refit_are_not_lost(monkeypatch):
    walks, new_walks = generate_walks([2] * 400), generate_walks([1] * 60, seed=1)
    index = Index(SHAPE)
    index.add(walks)

    def replace_walks(start, end):
        index.remove(walk_id for _, walk_id, _ in walks[start:end])
        index.add(new_walks[start:end])

    def fit_during_writes(sample):
        replace_walks(0, 30)
        return Shortlist(sample)

    monkeypatch.setattr(index_module, "Shortlist", fit_during_writes)
    index.refit_shortlist()
    replace_walks(30, 60)
    for *_, probe in walks[:60:6] + new_walks[::6]:
        assert list_neighbours(index.search(probe))[:3] == search_exhaustively(walks[60:] + new_walks, probe)[:3]


def test_a_walk_outside_the_shortlists_training_distribution_is_found():
    index, rng = build_index(generate_walks([2] * 2000)), np.random.default_rng(1)
    outliers = rng.standard_normal((20, *SHAPE), np.float32)
    index.add([(f"odd{position}", f"odd{position}", embedding) for position, embedding in enumerate(outliers)])
    probes = outliers + 0.3 * rng.standard_normal(outliers.shape, np.float32)
    assert [index.search(probe).neighbours[0].walk_id for probe in probes] == [f"odd{n}" for n in range(20)]


def test_remaining_walks_are_found_after_most_are_removed(build_fitted_index):
    walks = generate_walks([2] * 2000)
    index = build_fitted_index(walks)
    index.remove(walk_id for _, walk_id, _ in walks[600:])
    assert index.get_embedding(walks[600][1]) is None
    assert len(index.list_walks()) == 600
    for probe in (walks[0][2], walks[600][2], np.zeros(SHAPE, np.float32)):
        assert list_neighbours(index.search(probe))[:3] == search_exhaustively(walks[:600], probe)[:3]


def test_a_walk_erased_before_it_is_fetched_is_omitted(monkeypatch):
    monkeypatch.setattr(index_module, "HELD_BYTES", 0)
    walks = generate_walks([1] * 600)
    assert (
        list_neighbours(build_index(walks, make_fetch_function(walks[1:])).search(walks[0][2]))[0]
        == search_exhaustively(walks[1:], walks[0][2])[0]
    )


def test_a_gallery_of_identical_embeddings_can_be_searched(build_fitted_index):
    embedding = np.ones(SHAPE, np.float32)
    search = build_fitted_index([(f"s{n}", f"w{n}", embedding) for n in range(600)]).search(embedding)
    assert [person.distance for person in search.neighbours] == [0] * MIN_RANKED


@pytest.mark.parametrize("probe", [np.full(SHAPE, np.nan, np.float32), np.zeros((4, 64), np.float32)])
def test_a_non_finite_or_wrongly_shaped_probe_is_refused(probe):
    with pytest.raises(ValueError, match="finite, and of the gallery's shape"):
        build_index(generate_walks([1])).search(probe)

"""The rule on made-up searches. Strangers lie about 1 apart."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gaitdef.gallery.index.nearest import Neighbour, NeighbourSearch
from gaitdef.gallery.scoring.calibration import read_calibration
from gaitdef.gallery.scoring.decision import decide_match
from gaitdef.gallery.scoring.score import build_reference, combine_scales
from harness.live import build_synthetic_calibration

CALIBRATION = build_synthetic_calibration("model", far=1)
COHORT = [1.0] * 8
seeded = settings(derandomize=True, max_examples=150, deadline=None)
distances = st.lists(st.floats(0, 1.3), min_size=1, max_size=12).map(sorted)


def decide_distances(
    distances,
    target=0.01,
    people=None,
    walks_each=1,
    magnitude=1,
    impostor_scale=1,
    claim=None,
    calibration=CALIBRATION,
):
    neighbours = [Neighbour(f"p{rank}", "walk", distance) for rank, distance in enumerate(distances)]
    people = people or len(neighbours)
    search = NeighbourSearch(neighbours, people, people * walks_each, None if claim is None else neighbours[claim])
    return decide_match(
        search, magnitude, {"walk": impostor_scale}, calibration, target, neighbours[1:] if claim is None else []
    )


def get_probability(*arguments, **options):
    return decide_distances(*arguments, **options).probabilities["p0"]


@pytest.mark.parametrize(
    ("distances", "reason"),
    [
        ([0.5], None),
        ([0.5, *COHORT], None),
        ([0.82, *COHORT], "weak_match"),
        ([0.98], "no_one_close"),
        ([0.0, 0.0], "ambiguous"),
        ([0.5, 0.53, *COHORT], "ambiguous"),
        ([0.5, 0.57, *COHORT], "ambiguous"),  # a wider gap, but either could be named
        ([0.72, *[0.84] * 5], "resembles_many"),
    ],
)
def test_each_unknown_has_its_reason(distances, reason):
    decision = decide_distances(distances)
    assert (decision.reason, decision.match is None) == (reason, reason is not None)


def test_no_target_names_someone_who_is_as_far_as_a_usual_stranger():
    assert decide_distances([0.95], target=0.5).reason == "no_one_close"


def test_a_small_impostor_scale_shows_that_strangers_come_nearer_to_this_walk():
    assert decide_distances([0.6]).match
    assert decide_distances([0.6], impostor_scale=0.6).reason == "no_one_close"
    assert get_probability([0.3], impostor_scale=0.5) == pytest.approx(get_probability([0.6]))


def test_the_impostor_scale_shrinks_with_near_perturbed_copies_unfamiliar_masks_and_length():
    def compute_scale(spread=1.0, magnitude=1.0, frames=75):
        embeddings = np.float32([0, spread, -spread])[:, None, None] * np.ones((2, 4), np.float32)
        return build_reference(embeddings, np.float32([magnitude, 9, 9]), None, frames).impostor_scale

    assert (
        0
        < compute_scale(spread=0)
        < max(compute_scale(spread=0.5), compute_scale(magnitude=2), compute_scale(frames=300))
        < compute_scale()
    )


def test_the_impostor_scale_shrinks_with_the_residual_unfamiliar_masks_and_length():
    def compute_scale(residual=0.9, magnitude=1.0, frame_count=75):
        return build_reference(
            np.ones((1, 2, 4)), np.float32([magnitude]), np.float32([residual]), frame_count
        ).impostor_scale

    smaller = compute_scale(residual=0.7), compute_scale(magnitude=1.5), compute_scale(frame_count=300)
    assert 0 < compute_scale(residual=0) < min(smaller) <= max(smaller) < compute_scale()


def test_a_fault_counts_most_when_both_walks_have_it():
    scales = np.float32([1.0, 0.64])  # of a clean walk and of a faulty one
    assert combine_scales(scales, 1.0) == pytest.approx([1, 0.8])
    assert combine_scales(scales, 0.64) == pytest.approx([0.8, 0.64])
    assert combine_scales(scales, None) is scales


def test_a_degraded_probe_is_not_taken_for_a_stranger_and_can_still_match():
    assert decide_distances(COHORT, magnitude=2).reason == "degraded_walk"
    assert decide_distances([0.5, *COHORT], magnitude=2).match


def test_the_probability_rises_with_people_and_with_walks():
    by_people = [get_probability([0.6, *COHORT][:people], people=people) for people in (1, 50, 10_000, 1_000_000)]
    by_walks = [get_probability([0.6, *COHORT], people=25, walks_each=count) for count in (1, 10, 100)]
    assert (np.diff(by_people) > 0).all()
    assert (np.diff(by_walks) > 0).all()


@seeded
@given(
    st.floats(0, 1.3),
    st.floats(0.3, 2),
    st.integers(1, 100),
    st.lists(st.tuples(st.floats(0, 2), st.integers(1, 500)), min_size=1, max_size=30),
)
def test_enrolling_someone_else_never_lowers_a_strangers_probability(distance, impostor_scale, walks, newcomers):
    """From a gallery of one upwards, whether the newcomer lies nearer to the probe or farther."""
    candidate = Neighbour("candidate", "walk", distance)
    neighbours, probabilities = [candidate], []
    for number, (far, more) in enumerate([*newcomers, (0, 0)]):
        search = NeighbourSearch(
            sorted(neighbours, key=lambda neighbour: neighbour.distance), len(neighbours), walks, candidate
        )
        probabilities.append(
            decide_match(search, 1, {"walk": impostor_scale}, CALIBRATION, 0.01).probabilities["candidate"]
        )
        neighbours.append(Neighbour(f"p{number}", "walk", far))
        walks += more
    assert all(after >= before * (1 - 1e-9) for before, after in pairwise(probabilities))


def test_a_third_person_far_away_does_not_lower_the_probability():
    assert get_probability([0.7, 0.85, 1.07]) == pytest.approx(get_probability([0.7, 0.85]))


def test_the_cohort_shows_that_strangers_come_nearer_here():
    assert decide_distances([0.7, *COHORT]).match
    assert decide_distances([0.7, *[0.82] * 5]).reason == "resembles_many"


def test_a_runner_up_who_is_only_as_near_as_the_crowd_does_not_block_a_match():
    assert decide_distances([0.5, 0.58, *COHORT], people=30).reason == "ambiguous"
    assert decide_distances([0.5, 0.58, *[0.68] * 8], people=30).match


@seeded
@given(distances, st.floats(1e-6, 0.5))
def test_a_match_is_the_nearest_person_and_within_the_target(distances, target):
    decision = decide_distances(distances, target)
    probabilities = list(decision.probabilities.values())
    assert probabilities == sorted(probabilities)
    assert 0 <= probabilities[0] <= probabilities[-1] <= 1
    assert decision.match is None or (decision.match.subject_id == "p0" and probabilities[0] <= target)


@seeded
@given(distances)
def test_verify_accepts_just_the_person_whom_identify_names(distances):
    accepted = [match for claim in range(len(distances)) if (match := decide_distances(distances, claim=claim).match)]
    assert accepted == [match for match in [decide_distances(distances).match] if match]


@seeded
@given(distances, st.sampled_from([2**-6, 8]))
def test_the_scale_of_the_model_changes_nothing(distances, scale):
    scaled = decide_distances(
        [scale * distance for distance in distances], calibration=build_synthetic_calibration("model", far=scale)
    )
    plain = decide_distances(distances)
    assert (scaled.reason, scaled.probabilities) == (plain.reason, pytest.approx(plain.probabilities))


@pytest.mark.parametrize(
    ("stored", "fault"),
    [({}, "no calibration"), ({"format": 3}, "cannot read"), (CALIBRATION.model_dump(), "other weights")],
)
def test_a_missing_or_foreign_calibration_is_not_used(stored, fault, caplog):
    assert read_calibration(stored, "another model") is None
    assert fault in caplog.text

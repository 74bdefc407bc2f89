"""Combining passes, on made-up scores and embeddings."""

import numpy as np
import pytest

from gaitdef.gallery.scoring.agreement import PassScore, group_by_person, group_into_tracks, has_several_people
from gaitdef.gallery.scoring.decision import combine_probabilities
from harness.live import build_synthetic_calibration

SHAPE, TARGET = (4, 48), 0.05
CALIBRATION = build_synthetic_calibration("model", far=(2 * SHAPE[1]) ** 0.5)


def build_pass(person, take, start=0, end=0, magnitude=1, **more):
    own, noise = (np.random.default_rng(seed).standard_normal(SHAPE, np.float32) for seed in (person, [person, take]))
    return PassScore(1.2 * own + 0.3 * noise[::-1], magnitude, start=start, end=end, **more)


def build_scored_pass(nearest, probability):
    return PassScore(
        np.empty(0), 1, nearest_subject=nearest, false_match_probability=probability, is_named=probability <= TARGET
    )


@pytest.mark.parametrize("shared", [0, 0.5, 1])  # how often a stranger's passes score alike
def test_more_passes_do_not_raise_a_strangers_false_match_rate(shared):
    random = np.random.default_rng(0)
    probabilities = np.where(random.random((6000, 4)) < shared, random.random((6000, 1)), random.random((6000, 4)))
    named = np.mean(
        [
            combine_probabilities([build_scored_pass("ada", probability) for probability in row], TARGET).is_named
            for row in probabilities
        ]
    )
    assert 0.6 * TARGET < named < TARGET + 0.007  # two and a half standard errors


def test_passes_that_all_match_name_the_person_but_one_lucky_pass_does_not():
    assert combine_probabilities([build_scored_pass("ada", 0.04)] * 4, TARGET) == (0, pytest.approx(0.04), True)
    assert combine_probabilities([build_scored_pass("bo", 0.06), build_scored_pass("ada", 0.04)], TARGET) == (
        1,
        pytest.approx(0.08),
        False,
    )


def test_passes_are_grouped_by_likeness_but_never_across_names_or_at_one_moment():
    assert group_by_person([build_pass(1, 1), build_pass(2, 1), build_pass(1, 2)], CALIBRATION) == [[0, 2], [1]]
    assert group_by_person([build_pass(1, 1, 0, 3), build_pass(1, 2, 2, 5)], CALIBRATION) == [[0], [1]]
    look_alikes = [
        build_pass(1, 1, nearest_subject="ada", is_named=True),
        build_pass(1, 2),
        build_pass(1, 3, nearest_subject="bo", is_named=True),
    ]
    assert len(group_by_person(look_alikes, CALIBRATION)) == 2 and has_several_people(look_alikes, CALIBRATION)


def test_a_pass_that_does_not_match_never_borrows_the_name_of_one_like_it():
    passes = [build_pass(1, take, nearest_subject="ada", is_named=take % 2 == 1) for take in (1, 2, 3, 4)]
    assert group_into_tracks(passes, CALIBRATION) == [[0, 2], [1, 3]]


def test_strangers_differ_and_with_no_calibration_nothing_is_claimed():
    strangers = [build_pass(1, 1), build_pass(2, 1)]
    assert has_several_people(strangers, CALIBRATION) and not has_several_people(
        [build_pass(1, 1), build_pass(1, 2)], CALIBRATION
    )
    assert not has_several_people(strangers, None) and group_by_person(strangers, None) == [[0], [1]]
    assert combine_probabilities(strangers, TARGET) == (0, None, False)


def test_a_small_impostor_scale_shows_that_passes_are_only_as_near_as_strangers_here():
    assert group_by_person([build_pass(1, take, impostor_scale=1) for take in (1, 2)], CALIBRATION) == [[0, 1]]
    assert group_by_person([build_pass(1, take, impostor_scale=0.3) for take in (1, 2)], CALIBRATION) == [[0], [1]]


def test_one_poor_pass_does_not_veto_a_clear_match():
    matching = [
        build_pass(1, take, nearest_subject="ada", false_match_probability=1e-5, is_named=True) for take in (1, 2)
    ]
    outlier, degraded = (
        build_pass(2, 1, magnitude=magnitude, nearest_subject="bo", false_match_probability=0.7) for magnitude in (1, 2)
    )
    weak = PassScore(
        matching[0].embedding + 1.2 * build_pass(3, 1).embedding / 1.24,
        1,
        nearest_subject="ada",
        false_match_probability=0.1,
    )
    for passes in ([*matching, outlier], [matching[0], degraded], [matching[0], weak]):
        assert not has_several_people(passes, CALIBRATION) and combine_probabilities(passes, TARGET).is_named
    assert has_several_people([matching[0], outlier], CALIBRATION)  # a sound pass by a stranger is a second person


@pytest.mark.parametrize(("probability", "joined"), [(0.04, (True, True)), (0.2, (False, True)), (0.3, (False, False))])
def test_the_same_clothes_join_passes_that_are_only_somewhat_alike(probability, joined, monkeypatch):
    monkeypatch.setattr("gaitdef.gallery.scoring.agreement.compute_impostor_probability", lambda *_: probability)
    for clothes, expected in zip((frozenset(), frozenset({0, 1})), joined, strict=True):
        passes = [build_pass(1, take, tracklet=take, same_clothes=clothes) for take in (0, 1)]
        assert (len(group_by_person(passes, CALIBRATION)) == 1) == expected


def test_passes_of_one_tracklet_are_one_person_however_they_differ():
    passes = [build_pass(1, 0, tracklet=0), build_pass(2, 0, tracklet=0)]
    assert group_by_person(passes, CALIBRATION) == [[0, 1]] and not has_several_people(passes, CALIBRATION)

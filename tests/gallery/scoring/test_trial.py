"""A trial's figures, intervals and advice, on synthetic embeddings."""

import numpy as np

from gaitdef.gallery.scoring.trial import RefusedPass, SiteTrial, compare_walks
from gaitdef.gallery.scoring.trial_results import estimate_rate
from harness.sites import CALIBRATION, generate_site


def measure_walks(walks, refusals=()):
    comparisons = compare_walks(walks, CALIBRATION, None, has_probe_scales=True)
    return SiteTrial(walks, refusals, comparisons).measure_site(0.01, 1000)


def list_advice(results, code):
    return [advice.camera or advice.person for advice in results.advice if advice.code == code]


def test_the_interval_covers_the_true_share_although_each_persons_passes_are_correlated():
    random, people = np.random.default_rng(0), np.arange(12).repeat(8).astype(str).tolist()
    for true_share in (0.02, 0.5):
        shares = random.beta(true_share, 1 - true_share, (200, 12)).repeat(8, 1)
        rates = [estimate_rate(random.random(96) < row, people) for row in shares]
        assert np.mean([rate.low <= true_share <= rate.high for rate in rates]) >= 0.93
    assert estimate_rate([False] * 96, people).high > 0.2


def test_a_probe_is_never_matched_with_its_own_clip_if_there_is_another():
    walks = generate_site(range(12), ("door",))
    stranger = generate_site(range(99, 100), ("door",))
    mislabelled = [walk._replace(person="p00", clip="mislabelled") for walk in stranger]
    results = measure_walks(walks + mislabelled)
    assert (results.people["p00"].named.count, results.people["p00"].named.total) == (2, 4)
    assert list_advice(results, "single_clip") == []
    results = measure_walks([walk._replace(clip="only") for walk in walks])
    assert (results.overall.named.count, list_advice(results, "single_clip")) == (24, [None])


def test_the_advice_names_the_camera_to_move_and_the_people_to_enrol():
    walks = [walk for walk in generate_site(range(12)) if walk[:2] != ("p03", "hall")]
    walks += [walk._replace(person="duplicate") for walk in generate_site(range(1), clip_count=4) if walk.clip > "1"]
    refusals = [RefusedPass(f"p{person:02}", "roof", "0", "too_small", "Move closer.") for person in range(12)]
    results = measure_walks(walks, refusals)
    assert (results.cameras["roof"].refused, results.cameras["roof"].named.share) == ({"too_small": 12}, 0)
    assert list_advice(results, "move_camera") == ["roof"]
    assert list_advice(results, "enrol_from_camera") == list_advice(results, "strangers_named") == ["door", "hall"]
    assert results.people["p00"].confused_with == ["duplicate"]
    assert "Enrol p03 again from hall (no usable walk)." in [advice.detail for advice in results.advice]
    assert [budget.false_match_target for budget in results.overall.budgets] == [1e-4, 1e-3, 1e-2]
    assert results.overall.budgets[2].false_sightings_per_day == 1000 * results.overall.strangers_named.share > 0


def test_few_people_with_one_walk_each_give_no_share_named():
    results = measure_walks(generate_site(range(2), ("door",), clip_count=1))
    assert (results.has_enough_people, results.overall.named, results.overall.strangers_named.total) == (False, None, 2)
    assert results.advice[0].code == "too_few_people"

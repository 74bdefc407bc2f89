"""Adaptation on synthetic embeddings, where people whom the fit has not seen can be generated at will."""

import numpy as np
import pytest

from gaitdef.gallery.scoring.adaptation import decode_adaptation
from gaitdef.gallery.scoring.calibration import read_calibration
from gaitdef.gallery.scoring.trial import SiteTrial, compare_walks
from gaitdef.training.calibration.adapt import SiteFitter, adapt_to_site
from harness.sites import CALIBRATION, NO_CONDITIONS, generate_site


def adapt_walks(walks):
    return adapt_to_site(walks, [], compare_walks(walks, CALIBRATION, None, has_probe_scales=True), NO_CONDITIONS)


def measure_first_pairs(walks, calibration, comparisons=None):
    """The figures for the first camera's gallery, searched from each camera."""
    adaptation = decode_adaptation(calibration, NO_CONDITIONS)
    comparisons = comparisons or compare_walks(walks, calibration, adaptation, has_probe_scales=True)
    return SiteTrial(walks, [], comparisons).measure_site(0.01, 1000).pairs[:2]


def list_used_steps(site):
    return [step.step for step in site.steps if step.is_used]


def test_camera_means_name_unseen_people_as_the_held_out_figures_predict():
    walks, unseen = generate_site(range(12)), generate_site(range(20, 60))
    site = adapt_walks(walks)
    stored = read_calibration(site.calibration.model_dump(mode="json"), CALIBRATION.model)
    _, predicted = measure_first_pairs(walks, CALIBRATION, site.comparisons)
    same_before, before = measure_first_pairs(unseen, CALIBRATION)
    same_after, after = measure_first_pairs(unseen, stored)
    assert list_used_steps(site) == ["camera_means"]
    assert before.named.share < 0.5 < predicted.named.low <= after.named.share
    assert after.strangers_named.share <= 0.015 and after.misnamed == 0
    assert same_after == same_before


def test_a_held_out_distance_does_not_depend_on_either_persons_other_walks():
    walks = generate_site(range(12))
    changed = [walks[0]._replace(reference=walks[-1].reference), *walks[1:]]
    first, second = (SiteFitter(site, [], NO_CONDITIONS)._compute_held_out_distances(True) for site in (walks, changed))
    assert first[1, 2:] == pytest.approx(second[1, 2:], abs=1e-6)  # walk 1 is the changed person's too
    assert first[4, 6] != pytest.approx(second[4, 6], abs=1e-6)


@pytest.mark.parametrize(
    "walks",
    [
        generate_site(range(9)),
        generate_site(range(12), cameras=("door",)),
        generate_site(range(20), camera_offset=0),
    ],
    ids=["too few people", "one camera", "only a looser rule would gain"],
)
def test_the_calibration_is_kept_where_adapting_is_no_better(walks):
    site = adapt_walks(walks)
    assert (list_used_steps(site), site.calibration) == ([], CALIBRATION)


def test_no_stored_mean_is_near_one_persons_embedding():
    walks = generate_site(range(12)) + generate_site(range(2), cameras=("garage",))
    means = decode_adaptation(adapt_walks(walks).calibration, NO_CONDITIONS).centring.means
    assert set(means) == {"door", "hall"}
    assert (
        min(np.linalg.norm(walk.reference.embedding - mean, axis=1).mean() for walk in walks for mean in means.values())
        > 0.25  # two walks of one person lie 0.16 apart
    )


def test_the_rule_becomes_stricter_where_strangers_exceed_the_target():
    walks, unseen = (generate_site(people, ("door",), camera_offset=5) for people in (range(12), range(20, 50)))
    small_gallery = [walk._replace(is_enrolled=walk.person == "p20") for walk in unseen]
    site = adapt_walks(walks)
    [before], [after] = (measure_first_pairs(small_gallery, model) for model in (CALIBRATION, site.calibration))
    assert list_used_steps(site) == ["calibration"]
    assert after.strangers_named.share <= 0.015 < before.strangers_named.share
    assert after.named.share == 1

"""An adapted model and a gallery's trial over HTTP, with a stub model that returns synthetic embeddings."""

import numpy as np
import pytest

from gaitdef.gallery.scoring import score
from gaitdef.gallery.scoring.adaptation import decode_adaptation
from gaitdef.gallery.scoring.trial import SiteTrial, compare_walks
from gaitdef.model.errors import ModelError
from gaitdef.service.pipeline.calibration import load_adaptation
from gaitdef.training.calibration.adapt import adapt_to_site
from harness.sites import CALIBRATION, NO_CONDITIONS, generate_site

WALKS = generate_site(range(20, 25))
TRIAL = "/galleries/default/trial"


@pytest.fixture(scope="module")
def adapted():
    walks = generate_site(range(12))
    comparisons = compare_walks(walks, CALIBRATION, None, has_probe_scales=False)
    return adapt_to_site(walks, [], comparisons, NO_CONDITIONS).calibration


@pytest.fixture
def site_api(start_service, stub_embedder_class, adapted, monkeypatch):
    model, build_reference = stub_embedder_class(), score.build_reference
    model.calibration, model.conditions = adapted.model_dump(mode="json"), NO_CONDITIONS
    monkeypatch.setattr(score, "build_reference", lambda *batch: build_reference(*batch)._replace(impostor_scale=1))
    api = start_service(model)

    def use_walk(walk):
        model.embed = lambda walks: np.stack([walk.reference.embedding] * len(walks))
        return api

    api.use_walk = use_walk
    return api


def enrol_walks(api, walks, **fields):
    for walk in walks:
        take = int(walk.clip) + 2 * (walk.camera == "hall")
        api.use_walk(walk).enrol(walk.person, 1, take, **{"source": walk.camera} | fields).raise_for_status()


def list_searches(calibration):
    adaptation = decode_adaptation(calibration, NO_CONDITIONS)
    trial = SiteTrial(WALKS, [], compare_walks(WALKS, calibration, adaptation, has_probe_scales=False))
    return trial.list_searches(["door"], "hall", strangers=False)


@pytest.mark.parametrize("is_held_in_memory", [True, False])
def test_the_service_centres_only_walks_from_two_known_cameras(site_api, adapted, monkeypatch, is_held_in_memory):
    if not is_held_in_memory:
        monkeypatch.setattr("gaitdef.gallery.index.nearest.HELD_BYTES", 0)
    enrolled, probes = ([walk for walk in WALKS if walk.camera == camera] for camera in ("door", "hall"))
    enrol_walks(site_api, enrolled)
    enrol_walks(site_api, enrolled, gallery="renamed", source="porch")
    cases = [({"source": "hall"}, adapted), ({"source": "hall", "gallery": "renamed"}, CALIBRATION)]
    cases += [(query, CALIBRATION) for query in ({}, {"source": "porch"}, {"source": "door"})]
    for query, calibration in cases:
        for probe, search in zip(probes[::4], list_searches(calibration)[::4], strict=True):
            reply = site_api.use_walk(probe).identify(1, **query).json()
            decision, nearest = search.decide_match(calibration, 0.01), reply["candidates"][0]
            assert (reply["subject"], reply["reason"]) == (search.find_named_person(calibration, 0.01), decision.reason)
            assert nearest["distance"] == pytest.approx(search.search.neighbours[0].distance, rel=1e-4)
            expected = decision.probabilities[nearest["subject"]]
            assert nearest["false_match_probability"] == pytest.approx(expected, rel=1e-2)
    assert site_api.use_walk(probes[0]).identify(1, source="hall").json()["subject"] == "p20"
    site_api.delete("/galleries/default/subjects/p20").raise_for_status()
    assert site_api.identify(1, source="hall").json()["subject"] is None


def test_a_replaced_camera_is_judged_as_an_unknown_one(site_api):
    replaced = generate_site(range(20, 21), cameras=("another",))
    enrol_walks(site_api, WALKS[:2])
    enrol_walks(site_api, replaced, gallery="replaced", source="door")
    for probe, gallery in ((replaced[0], "default"), (WALKS[2], "replaced")):
        tagged = site_api.use_walk(probe).identify(1, gallery=gallery, source="hall").json()
        assert tagged["candidates"] == site_api.identify(1, gallery=gallery).json()["candidates"]


def test_a_gallerys_trial_needs_an_admin_and_two_people_and_omits_the_erased(site_api):
    assert site_api.post(TRIAL).json()["code"] == "gallery_not_found"
    enrol_walks(site_api, WALKS[:4])
    assert site_api.post(TRIAL).json()["code"] == "too_few_people"
    enrol_walks(site_api, WALKS[4:-2])
    site_api.delete("/galleries/default/subjects/p21").raise_for_status()
    for headers in (site_api.key("clerk", "enrol"), site_api.key("other", "admin", ["yard"])):
        assert site_api.post(TRIAL, headers=headers).status_code == 403
    results = site_api.post(TRIAL, params={"traffic": 100}).json()
    assert list(results["people"]) == ["p20", "p22", "p23", "p24"]
    assert results["people"]["p24"]["cameras"]["hall"] == {"passes": 0, "enrolled": 0, "searched": 0, "named": 0}
    assert results["cameras"]["hall"]["from_other_cameras"]["named"]["count"] == 6
    assert results["overall"]["budgets"][0]["false_match_target"] == 0.001
    assert [row["details"] for row in site_api.items("/audit", action="trial")] == [{"people": 4}]


def test_a_large_gallery_is_sampled_and_says_so(site_api, monkeypatch):
    monkeypatch.setattr("gaitdef.service.pipeline.gallery_trial.MAX_WALKS", 9)
    enrol_walks(site_api, WALKS[:12])
    results = site_api.post(TRIAL).json()
    assert len(results["people"]) == 2
    assert any("8 of the gallery's 12 walks" in advice["detail"] for advice in results["advice"])


def test_a_damaged_adaptation_is_refused(adapted, stub_embedder_class):
    model = stub_embedder_class()
    model.conditions = np.zeros((0, 2, 48), np.float32)
    with pytest.raises(ModelError, match="adaptation is damaged"):
        load_adaptation(model, adapted)

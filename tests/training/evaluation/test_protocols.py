"""Cases small enough to work out on paper. An embedding here is one number, so a distance is a difference."""

import numpy as np
import pytest

from gaitdef.training.data.corpus import DataError, Label
from gaitdef.training.evaluation.evaluate import check_cases, compute_distance_matrix, score_protocol
from gaitdef.training.evaluation.protocols import PROTOCOLS


def scored(protocol, walks):
    labels = [Label(*name.split("/")) for name in walks]
    return score_protocol(labels, np.float32(list(walks.values()))[:, None, None], PROTOCOLS[protocol])


def test_the_distance_is_a_mean_over_strips():
    assert compute_distance_matrix(np.float32([[[3, 4], [1, 0]]]), np.zeros((1, 2, 2), np.float32)).item() == 3


def test_casia_b_averages_over_pairs_of_different_views():
    gallery = {"a/nm-01/000": 0, "b/nm-01/000": 10, "a/nm-02/090": 0, "b/nm-02/090": 10}
    gallery |= {"a/nm-04/180": 0, "b/nm-04/180": 4}
    probes = {
        "a/nm-05/000": 3,  # right against 090, wrong against 180
        "b/nm-06/000": 9,  # right against both
        "a/nm-05/180": 3,  # right against both: its own view, where it would be wrong, is left out
        "a/bg-01/090": 6,  # wrong against both
        "b/cl-02/090": 4.5,  # wrong against 000, right against 180
    }
    result = scored("casia-b", gallery | probes)
    assert result["cases"]["NM"]["views"] == {"000": 75, "180": 100}
    assert [case["rank1"] for case in result["cases"].values()] == [87.5, 0, 50]
    assert result["mean"] == pytest.approx(137.5 / 3)


def test_ccpg_has_its_four_cases_and_takes_the_camera_from_the_view():
    walks = {
        "a/U0_D0/01_0": 0,
        "b/U0_D0/01_0": 10,
        "a/U0_D0_BG/01_1": 9,  # the same camera as the gallery of BG
        "a/U0_D0_BG/02_0": 1,
        "a/U1_D0/01_0": 7,
        "a/U1_D1/03_0": 0,
        "b/U1_D1/03_0": 10,
        "a/U0_D3/01_0": 0,
        "b/U0_D3/01_0": 10,
        "b/U3_D3/03_1": 8,
    }
    cases = scored("ccpg", walks)["cases"]
    assert {name: (case["probes"], case["gallery"]) for name, case in cases.items()} == {
        "CL-FULL": (4, 3),
        "CL-UP": (1, 2),
        "CL-DN": (1, 2),
        "BG": (2, 2),
    }
    assert cases["CL-FULL"]["views"] == pytest.approx({"01": 200 / 3, "02": 100})
    assert [cases[name]["rank1"] for name in ("CL-UP", "CL-DN", "BG")] == [100, 0, 100]


def test_the_generic_protocol_gives_ranks_precision_and_misses():
    walks = {"a/1/": 0, "a/2/": 7, "a/3/": 1, "b/1/": 10, "b/2/": 7.5, "c/1/": 20}
    case = scored("generic", walks)["cases"]["all"]
    # a/3 finds both of its walks first. b/2 finds a/2, then its own.
    assert (case["probes"], case["gallery"]) == (2, 4)
    assert (case["rank1"], case["rank"][2], case["map"]) == (50, 100, 75)
    # As strangers they lie 9 and 0.5 from someone, so a limit that names neither also misses a/3, at 1.
    assert (case["misses"][1.0], case["misses"][50.0]) == (100, 50)


def test_a_layout_that_does_not_fit_is_explained():
    with pytest.raises(DataError, match="lacks probes"):
        check_cases([Label("a", "monday", ""), Label("a", "tuesday", "")], PROTOCOLS["casia-b"])

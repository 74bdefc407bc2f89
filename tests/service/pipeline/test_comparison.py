"""Comparisons and reports, with the shipped model. Every walker is synthetic."""

import hashlib
import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from gaitdef.cli.demo import ENROLLED
from gaitdef.cli.main import app
from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.training.calibration.calibrate import compute_cllr, fit_likelihood
from harness.live import generate_walk_npy
from harness.scenes import Crossing, render_scene

ADA, ADA_SECOND_TAKE, BEN = (
    generate_walk_npy(ENROLLED["ada"]),
    generate_walk_npy(ENROLLED["ada"], 1),
    generate_walk_npy(ENROLLED["ben"]),
)


@pytest.fixture
def api(start_service, shipped_embedder, stub_video_models):
    return start_service(shipped_embedder)


def test_a_comparison_is_symmetric_and_bounded_and_keeps_only_an_audit_row(api):
    def compare(a, b, **fields):
        return api.post("/compare", files={"a": a, "b": b}, data=fields).json()

    same, swapped, different, identical = (
        compare(ADA, ADA_SECOND_TAKE),
        compare(ADA_SECOND_TAKE, ADA),
        compare(ADA, BEN),
        compare(ADA, ADA),
    )
    for field in ("distance", "false_match_probability", "log10_likelihood_ratio"):
        assert same[field] == pytest.approx(swapped[field])
    assert same["log10_likelihood_ratio"] > 1 > different["log10_likelihood_ratio"]
    assert (identical["log10_likelihood_ratio"], identical["bounded"]) == (pytest.approx(np.log10(300)), True)
    assert api.items("/galleries") == [] and api.items("/audit")[0]["id"] == identical["compare_id"]
    assert compare(ADA, ADA_SECOND_TAKE, b_end="0.3")["detail"].startswith("Clip B: ")
    assert [compare(ADA, ADA, **{field: "25"})["code"] for field in ("fps", "a_rate")] == ["invalid_request"] * 2
    assert api.post("/compare", content=ADA).json()["code"] == "walk_missing"


def test_a_report_is_self_contained_and_escapes_names(api, route_commands_to, tmp_path):
    (clip := tmp_path / "door.mp4").write_bytes(encode_rgb_video(render_scene([Crossing(ENROLLED["ada"], 1)])))
    (masks := tmp_path / "ada.npy").write_bytes(ADA)
    api.enrol("ada", ENROLLED["ada"], name="<script>Ada")
    route_commands_to(api)
    for command, still_count, strip_count in (
        (["identify", clip], 3, 1),
        (["compare", clip, masks], 3, 2),
        (["verify", "ada", masks], 0, 1),
    ):
        result = CliRunner().invoke(app, [*map(str, command), "--report", str(report := tmp_path / "r.html"), "--json"])
        reply, page = json.loads(result.stdout), report.read_text()
        assert "report" not in reply and "<script" not in page and not re.search(r'(src|href)="(?!data:)', page)
        assert (page.count("data:image/jpeg"), page.count("data:image/png")) == (still_count, strip_count)
        for expected_text in (
            hashlib.sha256(command[-1].read_bytes()).hexdigest(),
            reply["model"],
            "Strangers named",
            "not proof",
        ):
            assert expected_text in page
    assert "&lt;script&gt;Ada" in page
    assert CliRunner().invoke(app, ["identify", "--report", str(clip), str(masks)]).exit_code == 1
    assert not {"report", "pictures"} & set(api.identify(1).json())


def test_the_fitted_ratio_is_the_true_one_for_known_distributions():
    rng = np.random.default_rng(0)
    same, different = 10 ** rng.normal(0, 0.1, 20_000), 10 ** rng.normal(0.3, 0.1, 20_000)
    fitted = fit_likelihood(same, different, people=1000)
    assert (fitted.even, fitted.slope) == pytest.approx((10**0.15, 30 / np.log(10)), rel=0.04)
    assert compute_cllr(np.zeros(3), np.zeros(5)) == pytest.approx(1)
    assert fit_likelihood(same, 1000 * different, people=5).compute_log10_ratio(1e-9) == 1  # five people make ten pairs

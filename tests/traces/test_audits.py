"""The methods, the protocols and the commands. The traces are synthetic, except in the last test."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.cli.output import CommandError
from gaitdef.traces import TraceError, link, match
from gaitdef.traces.audit import Options, audit_link, audit_match
from gaitdef.traces.source import Source, read_source

BRIGHTKITE = Path(__file__).parents[3] / "shared/data/brightkite.csv.xz"


def run_command(*arguments):
    return CliRunner().invoke(app, ["traces", *map(str, arguments)], catch_exceptions=False).stdout


def make_dense_source(intervals):
    """Generates Geolife-style files along one route, with no stay. User `n` has a fix every `intervals[n]` seconds."""
    user, file, step = np.indices((len(intervals), 4, 30)).reshape(3, -1)
    time = 1e9 + 1e5 * user + (30 * file + step) * np.array(intervals)[user]
    return Source(
        pd.DataFrame({"user": user, "time": time, "lat": 40 + step / 1e3, "lon": 116.0, "file": 4 * user + file}), {}
    )


@pytest.mark.parametrize("method", link.METHODS)
def test_linking_succeeds_only_when_users_differ(make_source, method):
    assert audit_link(make_source(), Options([method]))["top1"] > 0.9
    assert audit_link(make_source(12, 10, shared_locations=True), Options([method]), epochs=2)["top1"] < 0.3


@pytest.mark.parametrize("method", match.METHODS)
def test_matching_succeeds_only_when_users_differ(make_source, method):
    assert audit_match(make_source(), Options([method]))["f1"] == 1
    assert audit_match(make_source(20, 4, shared_locations=True), Options([method]))["recall"] < 0.3


def test_every_method_handles_two_users_in_one_cell(make_source):
    source, options = make_source(user_count=2), Options(["all"], cell_size=1e6)
    assert [row["top5"] for row in audit_link(source, options, epochs=1)["methods"]] == [1] * 7
    assert [row["f1"] for row in audit_match(source, options)["methods"][1:]] == [0] * 5
    assert [row["f1"] for row in audit_match(source, options, protocol="paper")["methods"]] == [0] * 6


def test_default_matcher_uses_the_sampling_interval_of_dense_tracks():
    source = make_dense_source([1, 2, 3, 5, 10, 15, 30, 60])
    report = audit_match(source, Options())
    assert (report["f1"], report["data"]["points"], report["data"]["stay_points"]) == (1, 960, 0)
    for options, stays in ((Options(["tfidf"]), None), (Options(), True)):
        with pytest.raises(TraceError, match=r"no stay points.*--no-stays"):
            audit_match(source, options, stays)


def test_default_matcher_does_not_use_the_date(make_source):
    source = make_source(20, 4, shared_locations=True)
    shifted = source.fixes.assign(time=source.fixes["time"] + 70 * 86_400 * source.fixes["user"])
    assert audit_match(Source(shifted, {}), Options()) == audit_match(source, Options())


def test_trace_without_stay_points_counts_as_unmatched(make_source):
    fixes = make_source(user_count=5).fixes
    fixes = fixes.assign(lat=fixes["lat"] - 9, lon=fixes["lon"] + 114, file=fixes.index // 8)
    moving = make_dense_source([1]).fixes
    source = Source(pd.concat([fixes, moving.assign(user=5, file=moving["file"] + 100)], ignore_index=True), {})
    rows = audit_match(source, Options(["all"]), stays=True)["methods"]
    assert [(row["precision"], row["recall"]) for row in rows] == [(1, 5 / 6)] * 6


def test_macro_f1_is_the_harmonic_mean_of_macro_precision_and_recall():
    metrics = link.evaluate_ranking(np.eye(2)[[0, 0, 0, 1]], np.array([0, 0, 1, 1]), 0)
    precision, recall = (2 / 3 + 1) / 2, (1 + 1 / 2) / 2
    assert metrics == {"top1": 0.75, "top5": 1, "macro_f1": pytest.approx(2 / (1 / precision + 1 / recall))}


def test_only_mutual_best_pairs_are_joined():
    scores = np.array([[5, 1, -np.inf], [4, 3, -np.inf], [-np.inf] * 3])
    assert match.evaluate_mutual_best(scores, 0) == {"precision": 1, "recall": 1 / 3, "f1": 0.5}


def test_balanced_pairs_ignore_pruned_true_pairs_and_weight_false_pairs():
    scores = np.array([[5, 1, -np.inf], [4, 3, -np.inf], [-np.inf] * 3])
    # At a threshold of 3, both remaining true pairs pass, and one false pair in six.
    expected = {"precision": 1 / (1 + 1 / 6), "recall": 1, "f1": 12 / 13}
    assert match.evaluate_balanced_pairs(scores) == pytest.approx(expected)


def test_ties_do_not_favour_the_true_pairing():
    assert match.evaluate_mutual_best(np.zeros((50, 50)), 0)["f1"] == 0
    assert link.evaluate_ranking(np.zeros((500, 50)), np.zeros(500, int), 0)["top1"] < 0.06


def test_seed_makes_sampling_and_metrics_reproducible(make_source):
    source, options = make_source(12, 10, shared_locations=True), Options(["svm", "gru"], max_users=8, seed=3)
    report = audit_link(source, options, epochs=1)
    assert (report["data"]["users"], report["data"]["sampled_from"]) == (8, 12)
    assert report == audit_link(source, options, epochs=1)


@pytest.mark.parametrize(("command", "metric"), [("link", "top1"), ("match", "f1")])
def test_commands_report_lower_risk_at_coarser_cells_and_no_user_names(synthetic_csv, tmp_path, command, metric):
    json_output = run_command(command, synthetic_csv, "--json", "--plot", tmp_path / "risk.png")
    report = json.loads(json_output)
    assert report[metric] == report["curve"][0][metric] == 1
    assert report["curve"][-1][metric] < 0.7
    assert (tmp_path / "risk.png").read_bytes().startswith(b"\x89PNG")
    text_output = run_command(command, synthetic_csv)
    assert "Read 720 rows" in text_output
    assert "100.0%" in text_output
    assert "person" not in text_output + json_output


def test_paper_protocol_is_labelled_and_is_not_the_default(synthetic_csv):
    assert "uses the true pairing" in run_command("match", synthetic_csv, "--protocol", "paper")
    paper = json.loads(run_command("match", synthetic_csv, "--protocol", "paper", "--json"))["data"]
    default = json.loads(run_command("match", synthetic_csv, "--json"))["data"]
    assert (paper["protocol"], "copies_kept" in paper) == ("paper", True)
    assert (default["protocol"], "copies_kept" in default) == ("strict", False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["link", "--method", "tfidf"], "no method 'tfidf'"),
        (["link", "--cell", "nan"], "--cell takes"),
        (["link", "--plot", "risk.txt"], "--plot takes"),
        (["link", "--min-trips", 99], "--min-trips"),
        (["link", "--area", "1,2,3,4"], "--area"),
        (["match", "--area", "1,2,3,4"], "--area"),
        (["match", "--area", "1,2,3,4", "--stays"], "--area"),
    ],
)
def test_invalid_option_raises_an_error_that_names_it(synthetic_csv, arguments, message):
    with pytest.raises(CommandError, match=message):
        run_command(*arguments, synthetic_csv)


def test_missing_extra_prints_the_install_command():
    program = "import sys; sys.modules['pandas'] = None; from gaitdef.cli.main import main; main()"
    process = subprocess.run([sys.executable, "-c", program, "traces", "link", "x.csv"], capture_output=True, text=True)
    assert process.returncode == 1
    assert "pip install '.[traces]'" in process.stderr


@pytest.mark.skipif(not BRIGHTKITE.exists(), reason="needs the Brightkite check-ins, which are not redistributed")
def test_default_methods_meet_accuracy_thresholds_on_brightkite():
    source = read_source(BRIGHTKITE)
    assert source.counts["zero_fixes"] == 3825
    assert audit_link(source, Options(validation=True))["top1"] > 0.93
    assert audit_match(source, Options(validation=True))["f1"] > 0.98

import json
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.model.embedder import Embedder
from gaitdef.model.errors import ModelError
from gaitdef.model.runtime import devices


def run_doctor(tmp_path, **settings):
    settings = {"GAITDEF_DATA_DIR": str(tmp_path), "GAITDEF_DEVICE": "cpu", **settings}
    result = CliRunner().invoke(app, ["doctor", "--json"], env=settings)
    return result.exit_code, {
        finding["check"]: finding["state"] for finding in map(json.loads, result.stdout.splitlines())
    }


def test_a_healthy_host_passes_and_nothing_is_stored(tmp_path, stub_video_models):
    checks = ("database", "disk", "device", "video models", "embedding", "request")
    assert run_doctor(tmp_path) == (0, dict.fromkeys(checks, "ok")) and not list(tmp_path.iterdir())


def test_each_failing_check_is_reported(tmp_path, stub_video_models, monkeypatch):
    (tmp_path / "gaitdef.db").write_text("not a database" * 100)
    status, states = run_doctor(tmp_path, GAITDEF_MODEL=str(tmp_path / "missing"))
    assert (status, states["database"], states["model"]) == (1, "fail", "fail")
    monkeypatch.setattr(Embedder, "embed", lambda self, walks, embed=Embedder.embed: 1.1 * embed(self, walks))
    assert run_doctor(tmp_path)[1]["embedding"] == "fail"


@pytest.mark.parametrize(
    ("is_available", "capability", "compiler", "cause"),
    [(False, (9, 0), "cc", "driver supports CUDA 13"), (True, (7, 0), "cc", "needs 7.5"), (True, (9, 0), None, "gcc")],
)
def test_an_unusable_gpu_is_skipped_or_refused_with_the_cause(
    monkeypatch, caplog, is_available, capability, compiler, cause
):
    """The GPU here is a mock."""
    cuda = SimpleNamespace(is_available=lambda: is_available, device_count=lambda: 1, get_device_name=lambda _: "card")
    cuda.get_device_capability, cuda.get_arch_list = lambda _: capability, lambda: ["sm_75", "sm_90a", "compute_120"]
    mock = SimpleNamespace(cuda=cuda, version=SimpleNamespace(cuda="13.2"), device=torch.device)
    monkeypatch.setattr(devices, "torch", mock)
    monkeypatch.setattr(devices, "has_nvidia_card", lambda: True)
    monkeypatch.setattr(devices.shutil, "which", lambda _: compiler)
    assert devices.choose_device("auto").type == "cpu" and cause in caplog.text
    with pytest.raises(ModelError, match=cause):
        devices.choose_device("cuda")

"""The `gaitdef` and `gaitdef-client` wheels."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]


def test_the_client_wheel_imports_alone_and_shares_no_file_with_the_full_wheel(tmp_path):
    [wheel_path] = WheelBuilder(str(ROOT / "client")).build(directory=str(tmp_path), versions=["standard"])
    full_paths = {file.distribution_path for file in WheelBuilder(str(ROOT)).recurse_included_files()}
    with zipfile.ZipFile(wheel_path) as wheel:
        assert "gaitdef/client/calls.py" in full_paths and full_paths.isdisjoint(wheel.namelist())
        wheel.extractall(site_directory := tmp_path / "site-packages")
    # With -S, this environment's .pth files are not processed, so its libraries are importable and its gaitdef is not.
    script = (
        f"import site, sys; site.addsitedir({str(site_directory)!r})\n"
        f"sys.path.append({sysconfig.get_path('purelib')!r})\n"
        "from gaitdef.client import Client, replies; Client(); print(replies.__file__)"
    )
    assert subprocess.check_output([sys.executable, "-IS", "-c", script], text=True).startswith(str(site_directory))

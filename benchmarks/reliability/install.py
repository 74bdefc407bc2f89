"""Install a wheel, then the git URL, each into a scratch environment; serve and identify from outside the checkout.

Both are built from the last commit. The scratch environments reuse this environment's dependencies.

python -m benchmarks.reliability.install
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from harness.live import Server, build_environment, generate_walk_npy

GIT_URL = f"git+{Path(__file__).resolve().parents[2].as_uri()}"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def check_install(requirement: str, venv_path: Path) -> str:
    venv.create(venv_path)
    python, gaitdef, data_dir = str(venv_path / "bin/python"), str(venv_path / "bin/gaitdef"), venv_path / "data"

    def run_command(*command: str) -> str:
        return subprocess.check_output(command, cwd=venv_path, env=build_environment(data_dir), text=True)

    run_command(*PIP, "--python", python, "install", "--no-deps", requirement)
    # Reuse the dependencies through a .pth file. Python ignores .pth files inside a directory added that way, so the
    # editable checkout is not importable.
    [site_packages] = venv_path.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if not run_command(python, "-c", "import gaitdef; print(gaitdef.__file__)").startswith(str(site_packages)):
        raise SystemExit("The checkout was imported instead of the installed package.")
    installed = {path.name.partition("-")[0] for path in site_packages.iterdir()} - {"borrowed.pth"}
    if installed != {"gaitdef"}:
        raise SystemExit(f"It installed {sorted(installed)}, and not gaitdef alone.")
    data_dir.mkdir()
    for directory in (venv_path, data_dir):  # write a user's model.py where `python -m` looks first
        (directory / "model.py").write_text("raise SystemExit('The user\\'s own model.py was imported.')")
    (venv_path / "walk.npy").write_bytes(generate_walk_npy(1))
    with Server(data_dir, command=[python, "-m", "gaitdef.cli"]):
        run_command(gaitdef, "enroll", "synthetic-1", "walk.npy")
        subject = json.loads(run_command(gaitdef, "identify", "walk.npy", "--json"))["subject"]
    if subject != "synthetic-1":
        raise SystemExit(f"The enrolled walk was identified as {subject}.")
    return "served and identified"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", directory, GIT_URL], check=True)
        [wheel] = Path(directory).glob("*.whl")
        print(
            f"{wheel.name} ({wheel.stat().st_size / 1e6:.1f} MB):",
            check_install(str(wheel), Path(directory, "from-wheel")),
        )
        print("git URL:", check_install(GIT_URL, Path(directory, "from-git")))

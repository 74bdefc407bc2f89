"""Everything that a GPU host must show, in one run: the GPU tests, the model beside its peers, the service and video.

Each stage is a separate process with a timeout, so the whole run ends within eight minutes. The report is
rewritten after each stage, and a stage that fails does not stop the rest. With no GPU, the same stages use the CPU.

python -m benchmarks.gpu [--out gpu.json] [--peers FILE] [--videos VIDEO...] [--only STAGE...]
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from gaitdef.model.concurrency import count_usable_cores
from gaitdef.model.video.encoding import encode_rgb_video
from harness.scenes import Crossing, render_scene

TIMEOUT_SECONDS = {"tests": 120, "model": 70, "service": 130, "video": 140}


def build_commands(peers: Path | None, videos: list[Path]) -> dict[str, list[object]]:
    """Each stage's module and arguments."""
    workers = max(1, count_usable_cores() // 2)  # the clients need cores too
    return {
        "tests": ["pytest", "tests/model/test_embedder.py", "tests/model/features/test_registration.py"],
        "model": ["benchmarks.speed", "--only", "model", "--seconds", 0.4, *(["--peers", peers] if peers else [])],
        "service": ["benchmarks.speed.request_path", "--workers", workers, "--clients", 1, 8, 32, "--seconds", 4],
        "video": ["benchmarks.speed.video", *videos],
    }


def run_stage(command: list[object], timeout_seconds: float) -> dict[str, object]:
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        arguments = [sys.executable, "-u", "-m", *map(str, command)]
        with subprocess.Popen(arguments, stdout=output, stderr=output, cwd=Path(__file__).parents[1]) as process:
            try:
                outcome = "failed" if process.wait(timeout_seconds) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "timed out"
                process.send_signal(signal.SIGINT)  # which lets the stage stop its server
                with suppress(subprocess.TimeoutExpired):
                    process.wait(4)
                process.kill()
        output.seek(0)
        lines = [json.loads(line) if line.startswith('{"') else line for line in output.read().splitlines()]
    return {"outcome": outcome, "seconds": round(time.monotonic() - started), "output": lines}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--peers", type=os.path.abspath, help="as for benchmarks.speed")
    parser.add_argument(
        "--videos", type=os.path.abspath, nargs="+", help="default: a drawing, in which the detector may find no one"
    )
    parser.add_argument("--only", nargs="+", choices=TIMEOUT_SECONDS, default=list(TIMEOUT_SECONDS))
    arguments, stages = parser.parse_args(), {}
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    report = {"gpu": gpu, "cores": count_usable_cores(), "torch": torch.__version__, "stages": stages}
    with tempfile.NamedTemporaryFile(prefix="synthetic-", suffix=".mp4") as synthetic_video:
        Path(synthetic_video.name).write_bytes(encode_rgb_video(render_scene([Crossing(1)])))
        for name in arguments.only:
            stages[name] = run_stage(
                build_commands(arguments.peers, arguments.videos or [synthetic_video.name])[name], TIMEOUT_SECONDS[name]
            )
            arguments.out.write_text(json.dumps(report, indent=1))
            print(f"{name}: {stages[name]['outcome']} in {stages[name]['seconds']} s", flush=True)
    return any(stage["outcome"] != "passed" for stage in stages.values())


if __name__ == "__main__":
    sys.exit(main())

"""How fast a real service processes videos, with /tracks, and what it finds in each. Linux only.

With --baseline, the service of another checkout takes each video too, in the same run.

python -m benchmarks.speed.video VIDEO... [--baseline CHECKOUT]
"""

import argparse
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter

import av

from harness.live import GAITDEF, Server


@contextmanager
def start_servers(baseline: Path | None) -> Iterator[dict[str, Server]]:
    """This checkout's service as `current` and, if there is a `baseline` checkout, its service as `baseline`."""
    commands = {"current": GAITDEF}
    commands |= {"baseline": ("env", f"PYTHONPATH={baseline.resolve() / 'src'}", *GAITDEF)} if baseline else {}
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        yield {name: stack.enter_context(Server(Path(directory, name), 1, argv)) for name, argv in commands.items()}


def read_cpu_seconds(server: Server) -> float:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def print_peak_memory(servers: dict[str, Server]) -> None:
    for name, server in servers.items():
        [peak] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
        print(f"Peak resident memory, {name}: {int(peak) // 1024} MiB", flush=True)


def time_videos(servers: dict[str, Server], files: Sequence[Path]) -> None:
    for server in servers.values():
        server.http.post("/tracks", params={"end": 1}, content=files[0].read_bytes())  # which loads the networks
    for file in files:
        with av.open(file) as container:
            seconds = container.duration / av.time_base
        for name, server in servers.items():
            started, cpu_time = perf_counter(), read_cpu_seconds(server)
            reply = server.http.post("/tracks", content=file.read_bytes(), timeout=1200).json()
            elapsed, cpu_time = perf_counter() - started, read_cpu_seconds(server) - cpu_time
            passes = [len(track["passes"]) for track in reply.get("tracks", [])]
            refusals = Counter(refused["refusal"]["code"] for refused in reply.get("refused", []))
            result = reply.get("code") or f"{len(passes)} tracks of {sum(passes)} passes; refused {dict(refusals)}"
            print(f"{file.name}, {name}: {seconds:.1f} s in {elapsed:.1f} s, {cpu_time:.1f} s of CPU; {result}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--baseline", type=Path)
    arguments = parser.parse_args()
    with start_servers(arguments.baseline) as servers:
        time_videos(servers, arguments.videos)
        print_peak_memory(servers)


if __name__ == "__main__":
    main()

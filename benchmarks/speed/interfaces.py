"""The interfaces' part of `benchmarks.speed`: a real server, over HTTP and from the command line."""

import re
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from benchmarks.speed.model_stages import Row, measure_median_ms
from gaitdef.model.network.layers import STEP
from gaitdef.model.network.model_file import load_model, save_model
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from harness import formats
from harness.live import GAITDEF, Server, build_environment

FORMS = {
    "aligned npy": lambda masks: formats.encode_npy(convert_masks_to_walk(masks).masks),
    **{name: formats.LOSSLESS[name] for name in ("png parts", "stored zip", "tar.gz", "npz", "gif")},
    "coco json": lambda masks: formats.encode_json([formats.encode_plain_run_lengths(mask) for mask in masks]),
    "h264 mp4": formats.LOSSY["h264 mp4"],
}


def build_post(server: Server, path: str, parts: list[tuple[str, bytes]]) -> httpx.Request:
    request = server.http.build_request("POST", path, files=[("walk", (name or "walk", data)) for name, data in parts])
    request.read()  # encoded once, outside the timing
    return request


def parse_stage_timings(reply: httpx.Response) -> dict[str, float]:
    header = reply.headers.get("server-timing", "")
    return {name: float(duration) for name, duration in re.findall(r"(\w+);dur=([\d.]+)", header)}


def time_requests(server: Server, requests: list[httpx.Request], clients: int = 1) -> Row:
    def send_request(request: httpx.Request) -> tuple[float, dict[str, float]]:
        start = time.perf_counter()
        reply = server.http.send(request).raise_for_status()
        return 1000 * (time.perf_counter() - start), parse_stage_timings(reply)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        times, stages = zip(*pool.map(send_request, requests), strict=True)
    return {
        "clients": clients,
        "median_ms": round(float(np.median(times)), 1),
        "per_second": round(len(requests) / (time.perf_counter() - start), 1),
        "stages_ms": {name: round(float(np.median([timings[name] for timings in stages])), 1) for name in stages[0]},
    }


def time_command(data_dir: Path, *arguments: str) -> float:
    command = [*GAITDEF, *arguments]
    return measure_median_ms(
        lambda: subprocess.run(command, env=build_environment(data_dir), capture_output=True, check=True), 1.5, 1
    )


def measure_interfaces(
    data_dir: Path, walks: dict[int, list[np.ndarray]], model: Path | None, device: str, repeats: int
) -> Iterator[Row]:
    """`walks` holds several people's raw masks for each length. All but the first of each are enrolled."""
    yield {"what": "gaitdef --help", "median_ms": time_command(data_dir, "--help")}
    with Server(data_dir, model=model, device=device) as server:
        yield {"what": "start", "seconds": round(server.start_seconds, 1)}
        # Each new input length builds kernels, which cost time once and stay in memory. Rising order is the worst case.
        longest = convert_masks_to_walk(walks[max(walks)][0]).masks
        lengths = range(min(walks), min(len(longest), 240) + 1, STEP)
        for ordinal in ("first", "second"):
            row = time_requests(
                server, [build_post(server, "/embed", formats.encode_npy(longest[:frames])) for frames in lengths]
            )
            yield {"what": f"every length, {ordinal} time", "lengths": len(lengths), **row}
        for frames, (probe, *references) in walks.items():
            paths = [f"/galleries/default/subjects/{frames}-{index}/walks" for index in range(len(references))]
            enrolments = [
                build_post(server, path, formats.encode_frames(masks))
                for path, masks in zip(paths, references, strict=True)
            ]
            yield {"what": "enrol", "form": "png parts", "frames": frames, **time_requests(server, enrolments)}
            count = max(3, repeats * 80 // frames)
            for name, form in FORMS.items():
                request, row = (
                    build_post(server, "/identify", form(probe)),
                    {"what": "identify", "form": name, "frames": frames},
                )
                server.http.send(request)
                yield row | time_requests(server, [request] * count)
                if name in ("aligned npy", "png parts"):
                    yield row | time_requests(server, [request] * max(32, count), clients=32)
            directory = data_dir / f"walk-{frames}"
            directory.mkdir()
            for name, data in formats.encode_frames(probe):
                (directory / name).write_bytes(data)
            yield {
                "what": "gaitdef identify",
                "frames": frames,
                "median_ms": time_command(data_dir, "identify", str(directory)),
            }
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
        yield {"what": "peak resident memory", "megabytes": int(peak[0]) // 1024}

    net, info = load_model(model)
    net.parts.data *= 2  # change the fingerprint, so that the next start re-embeds
    save_model(data_dir / "next.safetensors", net, info)
    with Server(data_dir, device=device, model=data_dir / "next.safetensors") as restarted:  # ready once re-embedded
        frames = sum(frames * (len(same_length) - 1) for frames, same_length in walks.items())
        yield {"what": "start and re-embed", "frames": frames, "seconds": round(restarted.start_seconds, 1)}

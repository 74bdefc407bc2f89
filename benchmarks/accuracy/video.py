"""Videos to names through a real service with default settings. Linux only.

KTH, named as person01_walking_d1_uncomp.avi: the first half of each d1 video is enrolled. Its second half and the whole
d2, d3 and d4 videos probe.

Human3.6M, named as s_01_act_14_subact_01_ca_01.mp4: the first take of action 14 is enrolled from two cameras, and 12 s
of the second take probe from each.

With --scenes, the probes are the scenes of `benchmarks.accuracy.composed` instead: people abreast, crossing, passing a
pillar, and two at 1080p. With --baseline, the service of another checkout takes each video too.

python -m benchmarks.accuracy.video --kth DIRECTORY --h36m DIRECTORY [--scenes] [--baseline CHECKOUT]
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path

import av
import numpy as np

from benchmarks.accuracy import composed
from benchmarks.accuracy.composed import Scene, Walker
from benchmarks.speed.video import print_peak_memory, read_cpu_seconds, start_servers
from gaitdef.model.passes import Pass, select_usable_passes
from gaitdef.model.request import ReadRequest
from gaitdef.model.upload import read_passes
from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.model.video.models import VideoModels
from harness.live import Server, serialize_array

H36M_FPS = 10  # the files say 20
Uploads = list[tuple[str, bytes]]  # each with its person


def read_video_frames(file: Path) -> np.ndarray:
    with av.open(file) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def enrol_uploads(server: Server, gallery: str, uploads: Uploads, **query: float) -> None:
    path = f"/galleries/{gallery}/subjects/{{}}/walks"
    replies = [server.http.post(path.format(person), params=query, content=data).json() for person, data in uploads]
    print(f"{gallery} enrolments:", dict(Counter(reply.get("code", "enrolled") for reply in replies)), flush=True)


def report_searches(title: str, server: Server, uploads: Uploads, **query: object) -> None:
    replies = [(person, server.http.post("/identify", params=query, content=data).json()) for person, data in uploads]
    first = sum(bool(reply.get("candidates")) and reply["candidates"][0]["subject"] == name for name, reply in replies)
    failures = [reply for person, reply in replies if reply.get("subject") != person]
    outcomes = Counter(reply.get("subject") or reply.get("reason") or reply["code"] for reply in failures)
    print(f"{title}: rank-1 {first}/{len(replies)}, named {len(replies) - len(failures)}; the rest: {dict(outcomes)}")


def list_kth_files(directory: Path, scenario: str) -> dict[str, Path]:
    return {file.name[:8]: file for file in sorted(directory.glob(f"person*_{scenario}[_.]*"))}


def measure_kth(server: Server, directory: Path) -> None:
    halves: tuple[Uploads, Uploads] = [], []
    for person, file in list_kth_files(directory, "d1").items():
        for uploads, half in zip(halves, np.array_split(read_video_frames(file), 2), strict=True):
            uploads.append((person, encode_rgb_video(half, loss=0)))
    enrol_uploads(server, "kth", halves[0])
    report_searches("d1, second half", server, halves[1], gallery="kth")
    for scenario in ("d2", "d3", "d4"):
        uploads = [(person, file.read_bytes()) for person, file in list_kth_files(directory, scenario).items()]
        report_searches(scenario, server, uploads, gallery="kth")


def measure_human36m(server: Server, directory: Path) -> None:
    def read_take(number: int) -> Uploads:
        files = sorted(directory.glob(f"s_*_act_14_subact_0{number}_ca_0[12].mp4"))
        return [(file.name[:4], file.read_bytes()) for file in files]

    enrol_uploads(server, "h36m", read_take(1), fps=H36M_FPS)
    report_searches("Human3.6M", server, read_take(2), gallery="h36m", fps=H36M_FPS, end=12)


def read_usable_passes(file: Path, models: VideoModels, **options: float) -> list[Pass]:
    passes = read_passes([("", file.read_bytes())], ReadRequest(**options), models)
    return select_usable_passes(passes)


def load_kth_walkers(directory: Path, models: VideoModels) -> tuple[Uploads, list[list[Walker]]]:
    """The masks of each person's first two passes, and their next two as walkers."""
    uploads, walkers = [], []
    for person, file in list_kth_files(directory, "d1").items():
        passes = read_usable_passes(file, models)
        uploads += [(person, serialize_array(walk_pass.walk.masks)) for walk_pass in passes[:2]]
        walkers.append([composed.cut_out_walker(person, file, walk_pass) for walk_pass in passes[2:4]])
    return uploads, walkers


def load_human36m_walkers(directory: Path, models: VideoModels) -> list[Walker]:
    walkers = []
    for file in sorted(directory.glob("s_*_act_14_subact_02_ca_01.mp4")):
        passes = read_usable_passes(file, models, fps=H36M_FPS, start=4, end=10)
        walkers.append(composed.cut_out_walker(file.name[:4], file, max(passes, key=lambda item: len(item.masks))))
    return walkers


def report_scenes(title: str, servers: dict[str, Server], scenes: Iterable[Scene], gallery: str) -> None:
    counts, coverages = defaultdict[str, Counter[str]](Counter), defaultdict[str, list[float]](list)
    for scene in scenes:
        for name, server in servers.items():
            cpu_seconds = read_cpu_seconds(server)
            reply = server.http.post("/tracks", params={"gallery": gallery}, content=scene.video, timeout=1200).json()
            counts[name]["CPU seconds"] += read_cpu_seconds(server) - cpu_seconds
            counts[name]["video seconds"] += len(scene.positions) / scene.fps
            coverages[name] += composed.measure_coverage(scene, reply.get("tracks", [])).values()
            for track in reply.get("tracks", []):
                people = composed.find_people(scene, track["boxes"])
                counts[name].update({"tracks": 1, "tracks of two people": int(len(people) > 1)})
                if track["subject"]:
                    counts[name]["named" if track["subject"] in people else "named wrongly"] += 1
    for name in servers:
        totals = {key: round(value, 1) for key, value in counts[name].items()}
        print(f"{title}, {name}: {totals}; time tracked {np.round(sorted(coverages[name]), 2).tolist()}", flush=True)


def report_points(server: Server, scenes: Sequence[Scene]) -> None:
    """Enrols each person by a `point` on them, halfway through their scene."""
    outcomes = Counter[str]()
    for number, scene in enumerate(scenes):
        index = len(scene.positions) // 2
        for person, (x, y, _) in scene.positions[index].items():
            path = f"/galleries/point-{number}-{person}/subjects/{person}/walks"
            query = {"point": f"{index / scene.fps},{x},{y}"}
            reply = server.http.post(path, params=query, content=scene.video, timeout=1200).json()
            points = [list(map(float, item["point"].split(","))) for item in reply.get("passes", [])]
            boxes = [{"frame": round(seconds * scene.fps), "left": x, "right": x} for seconds, x, _ in points]
            outcomes[
                reply.get("code") or ("enrolled" if composed.find_people(scene, boxes) == {person} else "wrong")
            ] += 1
    print("Enrolled by point:", dict(outcomes), flush=True)


def measure_scenes(
    servers: dict[str, Server], enrolments: Uploads, kth: list[list[Walker]], human36m: list[Walker]
) -> None:
    pairs = list(batched(kth, 2, strict=False))[: len(kth) // 2]
    first_people = {first[0].person for first, _ in pairs}
    for server in servers.values():
        enrol_uploads(server, "all", enrolments)
        enrol_uploads(server, "half", [upload for upload in enrolments if upload[0] in first_people])
    long_walkers = list(map(composed.join_walkers, kth))
    rows = [
        composed.compose_abreast(long_walkers[1:5], 25, has_boxes=False),
        composed.compose_abreast(long_walkers[7:11], 25, has_boxes=True),
        composed.compose_abreast(human36m[:4], H36M_FPS, has_boxes=False),
        composed.compose_abreast(human36m[-4:], H36M_FPS, has_boxes=True),
    ]
    report_scenes("Four abreast", servers, rows, "all")
    wide = (composed.compose_pair(*map(composed.join_walkers, pair)) for pair in pairs)
    report_scenes("Two people at 1080p, one of them a stranger", servers, wide, "half")
    for title, compose in (("Crossings", composed.compose_crossings), ("Pillars", composed.compose_pillars)):
        scenes = (scene for pair in pairs for scene in compose(*map(composed.join_walkers, pair)))
        report_scenes(title, servers, scenes, "all")
    report_points(servers["current"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kth", type=Path, required=True)
    parser.add_argument("--h36m", type=Path, required=True)
    parser.add_argument("--scenes", action="store_true")
    parser.add_argument("--baseline", type=Path)
    arguments, models = parser.parse_args(), VideoModels()
    with start_servers(arguments.baseline) as servers:
        if arguments.scenes:
            human36m = load_human36m_walkers(arguments.h36m, models)
            measure_scenes(servers, *load_kth_walkers(arguments.kth, models), human36m)
        for name, server in () if arguments.scenes else servers.items():
            print(f"{name}:")
            measure_kth(server, arguments.kth)
            measure_human36m(server, arguments.h36m)
        print_peak_memory(servers)


if __name__ == "__main__":
    main()

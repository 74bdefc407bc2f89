"""Checks `gaitdef trial` against the service, and its adapted model against people whom it has not seen.

With --kth, a trial runs on the videos of KTH's scenes d1, d3 and d4. Its adapted model is then served, everyone is
enrolled from d1, and each pass of d3 and d4 is searched for over HTTP. The passes are sent as the trial's cached masks,
or with --video-probes as ranges of the videos themselves.

With --data, a model is adapted on a few random people of CASIA-A and of CASIA-C, and strangers are drawn from the rest.
CASIA-C has one camera, so its plain, quick and bag walks are labelled as three cameras that share every mask fault.
`benchmarks.accuracy.site_data` gives the layout of DATA.

python -m benchmarks.accuracy.trial [--kth VIDEOS] [--data DATA] [--cache DIRECTORY] [--model FILE]
"""

import argparse
import json
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import product
from pathlib import Path

import httpx
import numpy as np

from benchmarks.accuracy.cached import CachedEmbedder
from benchmarks.accuracy.labelled import WalkEvaluator
from benchmarks.accuracy.site_data import read_casia_a, read_casia_c
from gaitdef.cli.demo import serve_in_background
from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.scoring.adaptation import decode_adaptation
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.scoring.decision import DEFAULT_TARGET
from gaitdef.gallery.scoring.trial import SiteTrial, TrialWalk, compare_walks, summarise_outcomes
from gaitdef.gallery.scoring.trial_results import TrialResults, format_rate
from gaitdef.model.silhouette.walk import Walk
from gaitdef.service.api.app import create_app
from gaitdef.service.settings import Settings
from gaitdef.training.calibration.adapt import adapt_to_site
from gaitdef.training.data.clips import ClipPass, ClipReader
from gaitdef.training.data.datasets import console

_ENROLLING, _SEARCHING = "d1", ("d3", "d4")
_RANGE_PADDING_SECONDS = 0.4
_CASIA_C_WALKS = ("fn00", "fn02", "fq00", "fq01", "fb00", "fb01")
_GALLERY_SIZES = (3, 10, 40)


def run_kth_trial(videos: Path, directory: Path, model: Path | None) -> TrialResults:
    for video in sorted(videos.glob("person*_d[134]_*")):
        person, _, camera, _ = video.stem.split("_")
        (camera_directory := directory / "site" / person / camera).mkdir(parents=True)
        (camera_directory / video.name).symlink_to(video.absolute())
    command = [sys.executable, "-m", "gaitdef.cli", "trial", str(directory / "site"), "--json"]
    command += ["--out", str(directory / "site.safetensors"), "--report", str(directory / "trial.html")]
    document = json.loads(subprocess.check_output(command + ["--model", str(model)] * bool(model)))
    results, before = TrialResults.model_validate(document), document["adaptation"]["before"] or document
    for pair, unadapted in zip(results.pairs, before["pairs"], strict=True):
        print(
            f"Trial, {pair.enrolling} to {pair.searching}: named {format_rate(pair.named)} of {pair.named.total}, "
            f"before adapting {unadapted['named']['share']:.0%}; misnamed {pair.misnamed}; "
            f"strangers {pair.strangers_named.count} of {pair.strangers_named.total}"
        )
    print(*(f"{step['step']}: {step['detail']}" for step in document["adaptation"]["steps"]), sep="\n", flush=True)
    return results


def encode_upload(stored_walk: bytes) -> bytes:
    walk, file = Walk.from_bytes(stored_walk), BytesIO()
    np.savez(file, masks=walk.masks, timestamps=walk.frames / walk.fps)
    return file.getvalue()


def measure_service(http: httpx.Client, site: Path, results: TrialResults, *, has_video_probes: bool) -> None:
    videos = {(path.parts[-3], path.parts[-2]): path for path in sorted(site.glob("*/*/*"))}
    passes = {key: ClipReader().read_clip([(path.name, path.read_bytes())]) for key, path in videos.items()}

    def enrol_person(person: str) -> None:
        for walk in (item.walk for item in passes[person, _ENROLLING] if item.can_enrol):
            path = f"/galleries/default/subjects/{person}/walks"
            http.post(path, params={"source": _ENROLLING}, content=encode_upload(walk)).raise_for_status()

    def identify_pass(person: str, camera: str, item: ClipPass, *, as_video: bool = False) -> str | None:
        query: dict[str, str | float] = {"source": camera}
        if as_video:
            query |= {"start": max(item.start - _RANGE_PADDING_SECONDS, 0), "end": item.end + _RANGE_PADDING_SECONDS}
        content = videos[person, camera].read_bytes() if as_video else item.walk and encode_upload(item.walk)
        return http.post("/identify", params=query, content=content).json().get("subject") if content else None

    for person in results.people:
        enrol_person(person)
    names, stranger_names = ({camera: [] for camera in _SEARCHING} for _ in range(2))
    for person in results.people:
        probes = [(camera, item) for camera in _SEARCHING for item in passes.get((person, camera), ())]
        for camera, item in probes:
            names[camera].append((person, identify_pass(person, camera, item, as_video=has_video_probes)))
        http.delete(f"/galleries/default/subjects/{person}").raise_for_status()
        for camera, item in probes:
            stranger_names[camera] += [identify_pass(person, camera, item)] if item.walk else []
        enrol_person(person)
    for pair in results.pairs:
        if pair.enrolling == _ENROLLING and (answers := names.get(pair.searching)):
            share, strangers = np.mean([person == name for person, name in answers]), stranger_names[pair.searching]
            print(
                f"Service, {_ENROLLING} to {pair.searching}: named {share:.0%} of {len(answers)}, which is "
                f"{'within' if pair.named.low <= share <= pair.named.high else 'OUTSIDE'} the trial's interval; "
                f"misnamed {sum(name not in (person, None) for person, name in answers)}; "
                f"strangers {sum(map(bool, strangers))} of {len(strangers)}",
                flush=True,
            )


def embed_sites(data: Path, evaluator: WalkEvaluator) -> Iterator[tuple[str, list[TrialWalk]]]:
    casia_a = [(walk, walk.label.view) for walk in read_casia_a(data / "casia-a")]
    casia_c = [(walk, walk.label.condition[:2]) for walk in read_casia_c(data / "casia-c")]
    casia_c = [(walk, camera) for walk, camera in casia_c if walk.label.condition in _CASIA_C_WALKS]
    for name, labelled_walks in (("CASIA-A", casia_a), ("CASIA-C", casia_c)):
        walks = []
        for walk, camera in labelled_walks:
            if (evaluated := evaluator.evaluate_labelled_walk(walk)).sample:
                person, clip, reference = *walk.label[:2], Reference(*evaluated.sample[1:])
                walks.append(TrialWalk(person, camera, clip, reference, evaluated.enrols))
        yield name, walks


def measure_unseen_people(
    walks: Sequence[TrialWalk], calibration: Calibration, conditions: np.ndarray, sizes: Sequence[int]
) -> np.ndarray:
    """For each of `sizes`: % named between cameras; % of strangers between, within and from all."""
    adaptation = decode_adaptation(calibration, conditions)
    comparisons = compare_walks(walks, calibration, adaptation, has_probe_scales=True)
    people, rows = list(dict.fromkeys(walk.person for walk in walks)), []
    for size in sizes:
        gallery = [walk._replace(is_enrolled=walk.is_enrolled and walk.person in people[:size]) for walk in walks]
        trial, outcomes = SiteTrial(gallery, [], comparisons), {"between": [], "within": [], "all": []}
        for enrolling, searching in product([*trial.cameras, None], trial.cameras):
            kind = "all" if enrolling is None else "within" if enrolling == searching else "between"
            outcomes[kind] += trial.list_outcomes(
                [enrolling] if enrolling else trial.cameras, searching, [DEFAULT_TARGET]
            )
        figures = [summarise_outcomes(group, [DEFAULT_TARGET]) for group in outcomes.values()]
        rows.append([figures[0].named.share, *(item.strangers_named.share for item in figures)])
    return 100 * np.array(rows)


def report_site(
    name: str, walks: list[TrialWalk], calibration: Calibration, conditions: np.ndarray, draws: int
) -> None:
    random, people = np.random.default_rng(0), sorted({walk.person for walk in walks})
    fitted_count, used_steps, shipped, adapted = min(12, len(people) // 2 + 1), [], [], []
    sizes = sorted({min(size, len(people) - fitted_count) for size in _GALLERY_SIZES})
    for _ in range(draws):
        order = random.permutation(people).tolist()
        fitted = [walk for walk in walks if walk.person in order[:fitted_count]]
        unseen = [
            walk for person in order[fitted_count:][: max(_GALLERY_SIZES)] for walk in walks if walk.person == person
        ]
        site = adapt_to_site(fitted, [], compare_walks(fitted, calibration, None, has_probe_scales=True), conditions)
        used_steps += [step.step for step in site.steps if step.is_used]
        shipped.append(measure_unseen_people(unseen, calibration, conditions, sizes))
        is_changed = site.calibration != calibration
        adapted.append(
            measure_unseen_people(unseen, site.calibration, conditions, sizes) if is_changed else shipped[-1]
        )
    print(
        f"\n{name}, {draws} draws of {fitted_count} people; steps used:",
        {step: used_steps.count(step) for step in set(used_steps)},
    )
    print("Gallery, model: % named between cameras | % strangers between, within, from all cameras: mean (worst draw)")
    for (index, size), (label, rows) in product(enumerate(sizes), (("shipped", shipped), ("adapted", adapted))):
        mean, worst = np.mean(rows, 0)[index], np.max(rows, 0)[index]
        strangers = ", ".join(f"{mean[column]:.2f} ({worst[column]:.1f})" for column in (1, 2, 3))
        print(f"{size}, {label}: {mean[0]:.0f} | {strangers}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kth", type=Path, help="a directory of KTH's walking videos")
    parser.add_argument("--video-probes", action="store_true")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--cache", type=Path, help="a directory to keep embeddings in between runs")
    parser.add_argument("--out", type=Path, help="a new directory to keep the trial's report and model in")
    arguments, console.quiet = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as temporary:
        directory, cache = arguments.out or Path(temporary), arguments.cache or Path(temporary, "cache")
        if arguments.kth:
            results, key = run_kth_trial(arguments.kth, directory, arguments.model), secrets.token_hex(16)
            embedder = CachedEmbedder(directory / "site.safetensors", cache)
            app = create_app(Settings(data_dir=Path(temporary, "data"), api_key=key), embedder)
            headers = {"Authorization": f"Bearer {key}"}
            with (
                serve_in_background(app, 0) as url,
                httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False) as http,
            ):
                measure_service(http, directory / "site", results, has_video_probes=arguments.video_probes)
        if arguments.data:
            evaluator = WalkEvaluator(arguments.model, cache)
            for name, walks in embed_sites(arguments.data, evaluator):
                report_site(name, walks, evaluator.calibration, evaluator.embedder.conditions, arguments.draws)


if __name__ == "__main__":
    main()

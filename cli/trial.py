"""`gaitdef trial`."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gaitdef.cli import output
from gaitdef.cli.options import Report, check_report_path
from gaitdef.cli.output import AsJson, CommandError, format_plain_text
from gaitdef.cli.training import Device, Model, OtherPeople, check_output_path, create_clip_reader
from gaitdef.cli.videos import write_private_file
from gaitdef.service.vocabulary import ID_PATTERN

if TYPE_CHECKING:
    from gaitdef.gallery.scoring.trial_results import AdaptationStep, TrialResults
    from gaitdef.training.data.clips import ClipReader

_METAVAR = "[CAMERA=]VALUE"


def trial(
    directory: Annotated[Path, typer.Argument(help="Videos or masks, laid out as person/camera/clip.")],
    report: Report = None,
    out: Annotated[Path | None, typer.Option(help="A .safetensors file for a model adapted to this site.")] = None,
    traffic: Annotated[int, typer.Option(min=1, max=10**7, help="People who pass one camera in a day.")] = 1000,
    people: Annotated[str | None, typer.Option(help="Names and ranges, such as 001-020,ada. Default: all.")] = None,
    model: Model = None,
    other_people: OtherPeople = False,
    fps: Annotated[list[str] | None, typer.Option(metavar=_METAVAR, help="Default: a video's own rate, or 25.")] = None,
    rotate: Annotated[list[str] | None, typer.Option(metavar=_METAVAR, help="90, 180 or 270, clockwise.")] = None,
    pixel_aspect: Annotated[list[str] | None, typer.Option(metavar=_METAVAR, help="Width over height.")] = None,
    stream: Annotated[list[str] | None, typer.Option(metavar=_METAVAR, help="Which video stream, from 0.")] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure how well your own cameras name people, and adapt the model to them."""
    from gaitdef.gallery.scoring.decision import DEFAULT_TARGET
    from gaitdef.gallery.scoring.trial import SiteTrial, compare_walks
    from gaitdef.model.embedder import Embedder
    from gaitdef.model.network.model_file import load_model, save_model
    from gaitdef.service.pipeline.calibration import load_adaptation, load_calibration
    from gaitdef.training.calibration.adapt import adapt_to_site
    from gaitdef.training.calibration.site_walks import list_cameras, read_site
    from gaitdef.training.data.datasets import list_people
    from gaitdef.training.evaluation.evaluate import reject_training_people
    from gaitdef.training.evaluation.trial_report import add_command_advice, render_report

    check_report_path(report)
    if out and out.suffix != ".safetensors":
        raise CommandError("--out must end in .safetensors.")
    for path in filter(None, (report, out)):
        check_output_path(path)
    sources = list_people(directory, people)
    cameras = list_cameras(sources)
    if out and (invalid := [camera for camera in cameras if not re.fullmatch(ID_PATTERN, camera)]):
        raise CommandError(
            f"The camera {invalid[0]!r} cannot be a `source`, which is how the service recognises it. Rename its "
            "directories with only letters, digits and _ . : -"
        )
    readers = _create_readers(cameras, fps=fps, rotate=rotate, pixel_aspect=pixel_aspect, stream=stream)
    embedder = Embedder(model, device)
    if not other_people:
        reject_training_people(embedder.info, sources)
    if (calibration := load_calibration(embedder)) is None:
        raise CommandError("The model has no calibration, so it names no one. Run `gaitdef calibrate` first.")
    adaptation = None if out else load_adaptation(embedder, calibration)

    walks, refusals, skipped = read_site(sources, readers, embedder, calibration)
    comparisons = compare_walks(walks, calibration, adaptation, has_probe_scales=bool(len(embedder.conditions)))
    results, before = SiteTrial(walks, refusals, comparisons).measure_site(DEFAULT_TARGET, traffic), None
    steps: list[AdaptationStep] = []
    if out:
        calibration, comparisons, steps = adapt_to_site(walks, refusals, comparisons, embedder.conditions)
        if any(step.is_used for step in steps):
            before, results = results, SiteTrial(walks, refusals, comparisons).measure_site(DEFAULT_TARGET, traffic)
    add_command_advice(results, skipped, is_model_adapted=adaptation is not None, is_adapting=out is not None)

    if as_json:
        document = results.model_dump(mode="json") | {"skipped": skipped}
        if out:
            document["adaptation"] = {
                "out": str(out),
                "steps": [step.model_dump(mode="json") for step in steps],
                "before": before and before.model_dump(mode="json", include={"overall", "cameras", "pairs"}),
            }
        print(json.dumps(document))
    else:
        _print_results(results, before, steps)
    if report:
        write_private_file(report, render_report(results, before, steps, skipped).encode())
    if out:
        net, info = load_model(model)  # a second copy, since an embedder folds its network's batch norm
        save_model(out, net, info.model_copy(update={"calibration": calibration.model_dump(mode="json")}))
        if not as_json:
            advice = "Galleries need no re-embedding. Give each walk and search its camera's name as `source`."
            print(format_plain_text(f"Serve the model with GAITDEF_MODEL={out}. {advice}"))


def _create_readers(cameras: list[str], **options: list[str] | None) -> dict[str | None, ClipReader]:
    """Parses each `[CAMERA=]VALUE` of `options`. Returns a reader by camera, with the default under None."""
    values: dict[str | None, dict[str, Any]] = defaultdict(dict, {None: {}})
    for name, arguments in options.items():
        for argument in arguments or ():
            camera, _, value = argument.rpartition("=")
            if camera and camera not in cameras:
                raise CommandError(f"--{name.replace('_', '-')} names the camera {camera!r}, which no person has.")
            values[camera or None][name] = value
    return {camera: create_clip_reader(**values[None] | overrides) for camera, overrides in values.items()}


def _print_results(results: TrialResults, before: TrialResults | None, steps: list[AdaptationStep]) -> None:
    from gaitdef.training.evaluation.trial_report import build_tables, describe_method

    print(describe_method(results, is_held_out=before is not None))
    for table in build_tables(results, before, steps):
        print(f"\n{table.title}")
        output.print_listing(table.rows, as_json=False)
    print("\nWhat to do next")
    for line in [advice.detail for advice in results.advice] or ["Nothing: the trial found no fault."]:
        print(format_plain_text(f"- {line}"))

"""`gaitdef train`, `evaluate`, `export` and `calibrate`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gaitdef.cli import output
from gaitdef.cli.options import PixelAspect, Rotate, Stream
from gaitdef.cli.output import AsJson, CommandError, print_result

if TYPE_CHECKING:
    from gaitdef.training.data.clips import ClipReader
    from gaitdef.training.data.datasets import CorpusOptions

Dataset = Annotated[Path, typer.Argument(help="A directory of masks or videos, with a subdirectory for each person.")]
ProtocolName = Annotated[str, typer.Option("--protocol", help="casia-b, ccpg or generic.")]
People = Annotated[str | None, typer.Option(help="Names and ranges, such as 001-074,ada. Default: the protocol's.")]
Model = Annotated[
    Path | None, typer.Option(envvar="GAITDEF_MODEL", help="A model file, or 'open'. Default: the shipped one.")
]
Device = Annotated[str, typer.Option(envvar="GAITDEF_DEVICE", help="auto, cpu, cuda or cuda:N.")]
Fps = Annotated[float | None, typer.Option(min=1, max=1000, help="The frame rate. Default: a video's own, or 25.")]
ByCamera = Annotated[bool, typer.Option("--by-camera", help="The layout is person/camera/clip, as for `trial`.")]
OtherPeople = Annotated[
    bool, typer.Option("--other-people", help="Allow people who only share names with the model's training people.")
]

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_output_path(path: Path) -> None:
    """Call it before reading the data, which can take minutes."""
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise CommandError(f"{path} cannot be written. Name a file in a writable directory that exists.")


def create_clip_reader(**video_options: Any) -> ClipReader:
    from pydantic import ValidationError

    from gaitdef.cli.connection import load_settings
    from gaitdef.service.schemas.requests import WalkOptions
    from gaitdef.training.data.clips import ClipReader

    try:
        options = WalkOptions.model_validate(video_options).get_video_options()
    except ValidationError as error:
        cause = error.errors()[0]
        raise CommandError(f"--{str(cause['loc'][0]).replace('_', '-')}: {cause['msg']}.") from None
    return ClipReader(options, load_settings().video_models)


def _create_corpus_options(by_camera: bool, **video_options: Any) -> CorpusOptions:
    from gaitdef.training.data.datasets import CorpusOptions

    return CorpusOptions(create_clip_reader(**video_options), by_camera)


def train(
    dataset: Annotated[
        Path | None,
        typer.Argument(help="A directory of masks or videos, with a subdirectory for each person. `open` takes none."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The run's directory. The same command resumes it.")] = Path("runs/gaitdef"),
    recipe: Annotated[
        str | None,
        typer.Option(
            help="swift (default), mixed, profile, open, conditions, shrink, starter, paper, finetune or a file."
        ),
    ] = None,
    settings: Annotated[list[str] | None, typer.Option("--set", help="Change the recipe: loss.margin=0.3")] = None,
    iterations: Annotated[int | None, typer.Option(help="Stop after this many steps.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Stop after this many minutes instead.")] = None,
    start: Annotated[
        str | None, typer.Option("--from", help="Start from this model file, 'shipped' or 'open'.")
    ] = None,
    protocol: ProtocolName = "generic",
    people: People = None,
    calibrate_on: Annotated[str | None, typer.Option(help="People to hold out. Default: one in five.")] = None,
    terms: Annotated[str, typer.Option(help="The data's terms of use, for the model file.")] = "Not stated.",
    other_people: OtherPeople = False,
    by_camera: ByCamera = False,
    fps: Fps = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Train or fine-tune a model, and calibrate it on people held out."""
    from gaitdef.model.network.model_file import load_model
    from gaitdef.model.runtime.devices import choose_device
    from gaitdef.training import train as training
    from gaitdef.training.calibration.calibrate import read_splits
    from gaitdef.training.data.corpus import Corpus
    from gaitdef.training.evaluation.evaluate import reject_training_people
    from gaitdef.training.evaluation.protocols import get_protocol
    from gaitdef.training.recipe import load_recipe

    limits = [
        f"{name}={value}" for name, value in (("iterations", iterations), ("minutes", minutes)) if value is not None
    ]
    selected_recipe, splits = (
        load_recipe(recipe or ("finetune" if start else "swift"), [*(settings or []), *limits]),
        get_protocol(protocol),
    )
    choose_device(device)  # check the device first, since reading the data can take minutes
    if (dataset is None) != selected_recipe.is_synthetic_only:
        raise CommandError(
            "Give a DATASET, unless every person of the recipe's batch is synthetic, as with --recipe open."
        )
    if dataset is None:
        corpus, held_out, data, terms = Corpus([], []), None, "Synthetic walkers", training.SYNTHETIC_TERMS
    else:
        options = _create_corpus_options(by_camera, fps=fps, rotate=rotate, pixel_aspect=pixel_aspect, stream=stream)
        corpus, held_out = read_splits(dataset, people or splits.train, calibrate_on or splits.calibrate, options)
        data = f"{dataset.resolve().name}, {people or splits.train or f'{len(corpus.people)} people'}"
    model = None if start is None else Path(start)
    if model and held_out and not other_people:
        reject_training_people(load_model(model)[1], held_out.people)
    if run := training.train_model(
        corpus, held_out, selected_recipe, out, data=data, terms=terms, start=model, device_name=device
    ):
        print_result(
            run, as_json, f"Trained for {run['iterations']} iterations. Serve it with GAITDEF_MODEL={run['model']}"
        )


def evaluate(
    dataset: Dataset,
    protocol: ProtocolName = "generic",
    people: People = None,
    model: Model = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the curves in this PNG, SVG or PDF file.")] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Use float32 even where the service would not.")] = False,
    other_people: OtherPeople = False,
    by_camera: ByCamera = False,
    fps: Fps = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure a model's accuracy on labelled walks."""
    from rich.console import Console

    from gaitdef.model.embedder import Embedder
    from gaitdef.training.data.datasets import read_corpus
    from gaitdef.training.evaluation import evaluate as evaluation
    from gaitdef.training.evaluation import report
    from gaitdef.training.evaluation.protocols import get_protocol

    selected_protocol, embedder = get_protocol(protocol), Embedder(model, device, exact=exact)
    options = _create_corpus_options(by_camera, fps=fps, rotate=rotate, pixel_aspect=pixel_aspect, stream=stream)
    corpus = read_corpus(dataset, people or selected_protocol.test, options)
    if not other_people:
        evaluation.reject_training_people(embedder.info, corpus.people)
    evaluation.check_cases(corpus.labels, selected_protocol)
    scores = evaluation.score_protocol(corpus.labels, evaluation.embed_corpus(embedder, corpus), selected_protocol)
    if as_json:
        print(json.dumps({"model": embedder.fingerprint, "protocol": protocol, **scores, "skipped": corpus.skipped}))
    else:
        Console(width=200, markup=False, emoji=False).print(*report.build_tables(scores))
    if plot:
        report.plot_evaluation(scores, plot)


def export(
    out: Annotated[Path, typer.Argument(help="The ONNX file to write.")], model: Model = None, as_json: AsJson = False
) -> None:
    """Write a model's network as ONNX, for any number of frames."""
    from gaitdef.training.postprocess.export import export_onnx

    error = export_onnx(model, out)
    print_result(
        {"onnx": str(out), "error": error}, as_json, f"Wrote {out}. ONNX Runtime is within {error:.1e} of PyTorch."
    )


def calibrate(
    dataset: Dataset,
    people: Annotated[str | None, typer.Option(help="Names and ranges, such as 075-099,ada. Default: all.")] = None,
    model: Model = None,
    out: Annotated[Path, typer.Option(help="The model file to write.")] = Path("calibrated.safetensors"),
    plot: Annotated[Path | None, typer.Option(help="A PNG, SVG or PDF file. Default: a PNG beside --out.")] = None,
    other_people: OtherPeople = False,
    by_camera: ByCamera = False,
    fps: Fps = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Refit a model's false match probabilities on your own labelled walks."""
    from gaitdef.model.embedder import Embedder
    from gaitdef.model.network.model_file import load_model, save_model
    from gaitdef.training.calibration import calibrate as fitting
    from gaitdef.training.data.datasets import read_corpus
    from gaitdef.training.evaluation.evaluate import reject_training_people
    from gaitdef.training.evaluation.report import plot_trade_off

    plot = plot or out.with_suffix(".png")
    if plot.suffix.lower() not in _PLOT_SUFFIXES or plot == out:
        raise CommandError(f"Give --plot a name of its own that ends in {', '.join(_PLOT_SUFFIXES)}.")
    for path in (out, plot):
        check_output_path(path)
    net, info = load_model(model)
    embedder = Embedder(model, device)  # loads a second copy, since an embedder folds its network's batch norm
    options = _create_corpus_options(by_camera, fps=fps, rotate=rotate, pixel_aspect=pixel_aspect, stream=stream)
    corpus = read_corpus(dataset, people, options)
    if not other_people:
        reject_training_people(info, corpus.people)
    calibration = fitting.calibrate_model(embedder, corpus)
    save_model(out, net, info.model_copy(update={"calibration": calibration}))
    plot_trade_off(calibration, plot)

    if as_json:
        summary = {name: value for name, value in calibration.items() if name != "model"}
        print(json.dumps({"model": str(out), "plot": str(plot), **summary, "skipped": corpus.skipped}))
        return
    rows = [{name: f"{share:.2%}" for name, share in row.items()} for row in calibration["trade_off"]]
    output.print_listing(rows, as_json)
    print(
        output.format_plain_text(
            f"Measured on the {calibration['people']} people it was fitted on, and drawn in {plot}."
        )
    )
    print(output.format_plain_text(f"Serve it with GAITDEF_MODEL={out}. Galleries need no re-embedding."))

"""`gaitdef download`, and the annotated videos that `inspect` and `tracks` write."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gaitdef.cli import output
from gaitdef.cli.output import AsJson, CommandError
from gaitdef.model.request import VideoOptions

if TYPE_CHECKING:
    from gaitdef.model.passes import Pass
    from gaitdef.model.video.encoding import Annotation

VideoOut = Annotated[
    Path | None, typer.Option(help="An MP4 to write: the video with each person's outline, number and verdict on it.")
]


def download(as_json: AsJson = False) -> None:
    """Fetch the models that find people in video, 36 MB in all. Otherwise the first video does so."""
    from gaitdef.cli.connection import load_settings
    from gaitdef.model.video import models

    directory = load_settings().video_models or models.get_default_directory()
    models.download_models(directory)
    output.print_result({"folder": str(directory)}, as_json, f"The video models are in {directory}")


def check_video_out(out: Path, inputs: Sequence[Path]) -> None:
    if len(inputs) != 1 or not inputs[0].is_file():
        raise CommandError("--video draws on one video. Give a single file.")
    if out.suffix.lower() != ".mp4" or (out.exists() and out.samefile(inputs[0])):
        raise CommandError("--video must end in .mp4, and cannot be the input.")


def write_video(out: Path, source: Path, annotations: Sequence[Annotation], options: VideoOptions) -> None:
    from gaitdef.model.video.encoding import annotate_video

    if not any(annotation.outlines for annotation in annotations):
        raise CommandError("--video draws on ordinary video, and this upload is masks.")
    write_private_file(out, annotate_video(source.read_bytes(), annotations, options))


def write_private_file(path: Path, content: bytes) -> None:
    """Writes `content` to `path`. A new file gets mode 0600, since silhouettes and names are personal data."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def annotate_tracks(reply: dict[str, Any]) -> list[Annotation]:
    """Returns the annotations for a /tracks `reply` that has outlines."""
    from gaitdef.model.video.encoding import AMBER, GREEN, RED, Annotation

    def get_outlines(item: dict[str, Any]) -> dict[int, Any]:
        return {box["frame"]: box["outline"] for box in item["boxes"]}

    return [
        Annotation(f"{number}: {item['subject'] or 'unknown'}", GREEN if item["subject"] else AMBER, get_outlines(item))
        for number, item in enumerate(reply["tracks"], 1)
    ] + [Annotation(item["refusal"]["code"], RED, get_outlines(item)) for item in reply["refused"]]


def annotate_passes(passes: Sequence[Pass]) -> list[Annotation]:
    from gaitdef.model.video.encoding import GREEN, RED, Annotation

    return [
        Annotation(
            f"{walk_pass.number}: {walk_pass.refusal.code if walk_pass.refusal else 'good'}",
            RED if walk_pass.refusal else GREEN,
            {detection.frame_index: detection.outline for detection in walk_pass.detections},
        )
        for walk_pass in passes
        if walk_pass.detections
    ]

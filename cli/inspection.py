"""`gaitdef inspect`: decodes and grades a file locally, as the service would."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gaitdef.cli import output
from gaitdef.cli.options import PixelAspect, Rotate, Stream
from gaitdef.cli.output import AsJson, CommandError
from gaitdef.cli.videos import VideoOut, annotate_passes, check_video_out, write_private_file, write_video
from gaitdef.cli.walks import End, Fps, Label, PointAt, Start
from gaitdef.uploads import read_upload_files

if TYPE_CHECKING:
    from gaitdef.model.errors import Purpose


def inspect(
    path: Annotated[Path, typer.Argument(exists=True, help="A video, another file that holds a walk, or a folder.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The GIF to write. By default NAME.walk.gif, here.")
    ] = None,
    enrol: Annotated[bool, typer.Option("--enrol", help="Judge by the higher bar for enrolment.")] = False,
    fps: Fps = None,
    label: Label = None,
    point: PointAt = None,
    start: Start = None,
    end: End = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    video: VideoOut = None,
    as_json: AsJson = False,
) -> None:
    """Draw each pass as the model sees it, and say which frames are dropped and why."""
    from pydantic import ValidationError

    from gaitdef.cli.connection import load_settings
    from gaitdef.model import picture
    from gaitdef.model.embedder import Embedder
    from gaitdef.model.upload import read_passes
    from gaitdef.model.video.models import VideoModels
    from gaitdef.service.pipeline.calibration import apply_quality_check, load_calibration
    from gaitdef.service.schemas.requests import WalkOptions

    out = out or Path(f"{path.resolve().stem}.walk.gif")
    if out.suffix.lower() != ".gif" or out.resolve() == path.resolve():
        raise CommandError("--out must end in .gif, and cannot be the input.")
    purpose: Purpose = "enrol" if enrol else "identify"
    if video:
        check_video_out(video, [path])
    video_fields: dict[str, Any] = {"rotate": rotate, "pixel_aspect": pixel_aspect, "stream": stream}
    try:
        options = WalkOptions(fps=fps, label=label, point=point, start=start, end=end, **video_fields)
    except ValidationError as error:
        raise CommandError(
            "; ".join(
                f"--{str(field_error['loc'][0]).replace('_', '-')}: {field_error['msg']}"
                for field_error in error.errors()
            )
        ) from None
    settings = load_settings()
    passes = read_passes(read_upload_files(path), options.read_request(purpose), VideoModels(settings.video_models))
    embedder = Embedder(settings.model, "cpu")
    schedule, calibration = embedder.info.registration, load_calibration(embedder)
    for index, walk_pass in enumerate(passes):
        if walk_pass.walk:
            [magnitude] = embedder.measure([embedder.prepare(walk_pass.walk.clip())]).magnitudes.tolist()
            passes[index] = apply_quality_check(walk_pass, magnitude, calibration, purpose)
    pass_frames = [
        picture.draw_frames(walk_pass.masks, walk_pass.seconds, walk_pass.dropped, schedule) for walk_pass in passes
    ]
    write_private_file(out, picture.encode_animation(pass_frames, picture.compute_frame_rate(passes[0].seconds)))
    if video:
        write_video(video, path, annotate_passes(passes), options.get_video_options())

    for walk_pass in passes:
        drop_counts = Counter(walk_pass.dropped.values())
        details = [f"{len(walk_pass.masks) - len(walk_pass.dropped)} of {len(walk_pass.masks)} frames usable"]
        details += [f"{count} {reason.replace('_', ' ')}" for reason, count in drop_counts.items()]
        details += [f"{walk_pass.height} pixels tall"] if walk_pass.height else []
        details += [f"point {walk_pass.point}"] if walk_pass.point else []
        quality = walk_pass.walk.quality if walk_pass.walk else None
        details += [f"quality {quality}"] if quality else []
        verdict = f"refused. {walk_pass.refusal}" if walk_pass.refusal else f"good to {purpose}."
        document = {
            "number": walk_pass.number,
            "start": walk_pass.start,
            "end": walk_pass.end,
            "frames": len(walk_pass.masks),
            "height": walk_pass.height,
            "point": walk_pass.point and str(walk_pass.point),
            "quality": quality,
            "dropped": walk_pass.dropped,
            "refusal": walk_pass.refusal and {"code": walk_pass.refusal.code, "detail": walk_pass.refusal.detail},
            "animation": str(out),
        }
        message = (
            f"Pass {walk_pass.number}, {walk_pass.start:.1f} to {walk_pass.end:.1f} s ({', '.join(details)}): {verdict}"
        )
        output.print_result(document, as_json, message)
    if not as_json:
        print(output.format_plain_text(f"Wrote {out}" + (f" and {video}" if video else "")))
    if all(walk_pass.refusal for walk_pass in passes):
        raise typer.Exit(1)

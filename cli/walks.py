"""Commands that send walks to the service."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gaitdef.cli import output
from gaitdef.cli.options import PixelAspect, Report, Rotate, Stream, check_report_path
from gaitdef.cli.output import AsJson, CommandError
from gaitdef.cli.videos import VideoOut, annotate_tracks, check_video_out, write_private_file, write_video
from gaitdef.model.request import VideoOptions
from gaitdef.service.vocabulary import DEFAULT_GALLERY
from gaitdef.uploads import UploadError, read_upload_files

if TYPE_CHECKING:
    from gaitdef.client import Client
    from gaitdef.client.calls import Walk
    from gaitdef.client.options import EnrolOptions, SearchOptions

Subject = Annotated[str, typer.Argument(help="Your id for the person: letters, digits and _ . : -")]
Paths = Annotated[
    list[Path], typer.Argument(exists=True, help="Each is a video, or one walk's masks as a file or a folder.")
]
Gallery = Annotated[str, typer.Option("--gallery", "-g", help="The gallery's name.")]
Fps = Annotated[float | None, typer.Option(help="The frame rate. It wins over the file's own times.")]
Label = Annotated[int | None, typer.Option(help="The person to take from a label map, or the track from JSON.")]
PointAt = Annotated[str | None, typer.Option(metavar="SECONDS,X,Y", help="Take only the person at this place.")]
Start = Annotated[float | None, typer.Option(min=0, help="Leave out what comes before this many seconds.")]
End = Annotated[float | None, typer.Option(min=0, help="Leave out what comes after this many seconds.")]
Source = Annotated[str | None, typer.Option(help="The camera or segmenter.")]
Target = Annotated[float | None, typer.Option(help="The accepted chance of naming a stranger.")]

FRAME_SUFFIXES = {".png", ".bmp", ".jpg", ".jpeg"}
FATAL_ERROR_CODES = {
    "unreachable",
    "key_invalid",
    "role_forbidden",
    "gallery_forbidden",
    "invalid_request",
    "video_models_missing",
}

Clip = Annotated[Path, typer.Argument(exists=True, help="A video, or one walk's masks as a file or a folder.")]


def enroll(
    subject: Subject,
    paths: Paths,
    gallery: Gallery = DEFAULT_GALLERY,
    name: Annotated[str | None, typer.Option(help="A display name, in any script.")] = None,
    consent: Annotated[str | None, typer.Option(help="Your reference to the person's consent.")] = None,
    expires_at: Annotated[str | None, typer.Option(help="When to erase, such as 2031-01-31T00:00:00Z.")] = None,
    fps: Fps = None,
    label: Label = None,
    point: PointAt = None,
    start: Start = None,
    end: End = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    source: Source = None,
    as_json: AsJson = False,
) -> None:
    """Add walks of one person to a gallery."""

    def print_reply(path: str, reply: dict[str, Any]) -> None:
        outcome = "already enrolled" if reply["duplicate"] else "enrolled"
        outcome += f" (replaced its {', '.join(reply['changed'])})" if reply["changed"] else ""
        walk_details = "" if reply["passes"] else f", walk {reply['walk_id']} ({_format_frame_counts(reply)})"
        print(output.format_plain_text(f"{path}: {outcome} as {subject}{walk_details}"))
        _print_passes(reply["passes"])
        for flag in reply["flags"] or []:
            other_subject = f" ({flag['other_subject']})" if flag["other_subject"] else ""
            print(output.format_plain_text(f"  Flagged {flag['code']}{other_subject}: {flag['detail']}"))

    options: EnrolOptions = {"fps": fps, "label": label, "point": point, "start": start, "end": end, "source": source}
    options |= {"rotate": rotate, "pixel_aspect": pixel_aspect, "stream": stream}
    options |= {"name": name, "consent": consent, "expires_at": expires_at}
    _send_walks(
        paths,
        lambda client, walk: client.enrol(subject, walk, gallery=gallery, **options),
        None if as_json else print_reply,
    )


def identify(
    paths: Paths,
    gallery: Gallery = DEFAULT_GALLERY,
    top_k: Annotated[int, typer.Option(help="How many candidates to show.")] = 5,
    false_match_target: Target = None,
    fps: Fps = None,
    label: Label = None,
    point: PointAt = None,
    start: Start = None,
    end: End = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    source: Source = None,
    report: Report = None,
    as_json: AsJson = False,
) -> None:
    """Say who each walk belongs to, if anyone."""
    options: SearchOptions = {"fps": fps, "label": label, "point": point, "start": start, "end": end, "source": source}
    options |= {"rotate": rotate, "pixel_aspect": pixel_aspect, "stream": stream}
    options |= {"gallery": gallery, "false_match_target": false_match_target, "report": bool(report)}
    _send_walks(
        paths,
        lambda client, walk: client.identify(walk, top_k=top_k, **options),
        None if as_json else _print_search,
        report,
    )


def verify(
    subject: Subject,
    paths: Paths,
    gallery: Gallery = DEFAULT_GALLERY,
    false_match_target: Target = None,
    fps: Fps = None,
    label: Label = None,
    point: PointAt = None,
    start: Start = None,
    end: End = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    source: Source = None,
    report: Report = None,
    as_json: AsJson = False,
) -> None:
    """Say whether each walk belongs to one person."""
    options: SearchOptions = {"fps": fps, "label": label, "point": point, "start": start, "end": end, "source": source}
    options |= {"rotate": rotate, "pixel_aspect": pixel_aspect, "stream": stream}
    options |= {"gallery": gallery, "false_match_target": false_match_target, "report": bool(report)}
    _send_walks(
        paths, lambda client, walk: client.verify(subject, walk, **options), None if as_json else _print_search, report
    )


def tracks(
    paths: Paths,
    gallery: Gallery = DEFAULT_GALLERY,
    top_k: Annotated[int, typer.Option(help="How many candidates to show for each person.")] = 3,
    false_match_target: Target = None,
    fps: Fps = None,
    label: Label = None,
    point: PointAt = None,
    start: Start = None,
    end: End = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    source: Source = None,
    video: VideoOut = None,
    report: Report = None,
    as_json: AsJson = False,
) -> None:
    """Say who each person in a video is, and when they are seen. --json adds their boxes."""
    if video:
        check_video_out(video, paths)

    def print_reply(path: str, reply: dict[str, Any]) -> None:
        for number, track in enumerate(reply["tracks"], 1):
            _print_search(f"{path}, track {number}", track)
        if reply["refused"]:
            print(output.format_plain_text(f"{path}, in no track:"))
            _print_passes(reply["refused"])

    options: SearchOptions = {"fps": fps, "label": label, "point": point, "start": start, "end": end, "source": source}
    options |= {"rotate": rotate, "pixel_aspect": pixel_aspect, "stream": stream}
    options |= {"gallery": gallery, "false_match_target": false_match_target, "report": bool(report)}
    replies = _send_walks(
        paths,
        lambda client, walk: client.tracks(walk, top_k=top_k, outlines=bool(video), **options),
        None if as_json else print_reply,
        report,
    )
    if video:
        video_options = VideoOptions(fps=fps, rotate=rotate, pixel_aspect=pixel_aspect, stream=stream)
        write_video(video, paths[0], annotate_tracks(replies[0]), video_options)
        if not as_json:
            print(output.format_plain_text(f"Wrote {video}"))


def _print_passes(passes: list[dict[str, Any]]) -> None:
    for walk_pass in passes:
        outcome = (
            f"not used. {walk_pass['refusal']['detail']}" if walk_pass["refusal"] else _format_frame_counts(walk_pass)
        )
        outcome += (
            f", walk {walk_pass['walk_id']}"
            if walk_pass.get("walk_id")
            else ", agrees"
            if walk_pass.get("agrees")
            else ""
        )
        interval = f"{walk_pass['start']:.1f} to {walk_pass['end']:.1f} s"
        print(
            output.format_plain_text(f"  Pass {walk_pass['number']}, {interval}, point {walk_pass['point']}: {outcome}")
        )


def _print_search(path: str, reply: dict[str, Any]) -> None:
    decision = f"match, {reply['subject']}" if reply["decision"] == "match" else f"unknown, {reply['reason']}"
    print(
        output.format_plain_text(
            f"{path}: {decision}" + ("" if reply["passes"] else f" ({_format_frame_counts(reply)})")
        )
    )
    _print_passes(reply["passes"])
    if reply["candidates"]:
        output.print_listing(reply["candidates"], False, ("subject", "name", "distance", "false_match_probability"))
    if reply["remedy"]:
        print(output.format_plain_text(reply["remedy"]))
    if reply["extrapolated"]:
        print("The gallery's size or the target is beyond the calibration's data, so the chances are extrapolated.")


def _format_frame_counts(reply: dict[str, Any]) -> str:
    walk = reply["walk"]
    quality = "" if walk["quality"] is None else f", quality {walk['quality']}"
    return f"{walk['frames_used']} frames used, {walk['frames_dropped']} dropped{quality}"


def _send_walks(
    paths: list[Path],
    send_walk: Callable[[Client, Walk], Mapping[str, Any]],
    print_reply: Callable[[str, dict[str, Any]], None] | None,
    report: Path | None = None,
) -> list[dict[str, Any]]:
    """One request per walk. A refused walk does not stop the rest, but the status is then 1."""
    from gaitdef.cli.connection import create_client
    from gaitdef.client import GaitdefError

    client, has_refusal, replies = create_client(), False, []
    # `frames/*.png` is one walk, not many.
    are_frames = all(path.suffix.lower() in FRAME_SUFFIXES and path.is_file() for path in paths)
    walks = [paths] if are_frames else [[path] for path in paths]
    check_report_path(report)
    if report and len(walks) > 1:
        raise CommandError("--report describes one walk. Give a single path.")
    for walk in walks:
        display_path = str(walk[0] if len(walk) == 1 else walk[0].parent)
        try:
            reply = dict(send_walk(client, [part for path in walk for part in read_upload_files(path)]))
        except (GaitdefError, UploadError) as error:
            if error.code in FATAL_ERROR_CODES:
                raise
            has_refusal = True
            output.print_error(f"{display_path}: {error}")
            reply = {"code": error.code, "detail": str(error)}
        if report and "report" in reply:
            write_private_file(report, reply.pop("report").encode())
        replies.append(reply)
        if print_reply is None:
            output.print_result({"path": display_path, **reply}, True, "")
        elif "code" not in reply:
            print_reply(display_path, reply)
    if has_refusal:
        raise typer.Exit(1)
    return replies


def compare(
    a: Clip,
    b: Clip,
    a_point: PointAt = None,
    b_point: PointAt = None,
    a_fps: Fps = None,
    b_fps: Fps = None,
    a_rotate: Rotate = None,
    b_rotate: Rotate = None,
    a_pixel_aspect: PixelAspect = None,
    b_pixel_aspect: PixelAspect = None,
    a_stream: Stream = None,
    b_stream: Stream = None,
    report: Report = None,
    as_json: AsJson = False,
) -> None:
    """Weigh whether two clips show the same person. No gallery is used."""
    from gaitdef.cli.connection import create_client

    check_report_path(report)
    reply = create_client().compare(
        a,
        b,
        a_options={
            "point": a_point,
            "fps": a_fps,
            "rotate": a_rotate,
            "pixel_aspect": a_pixel_aspect,
            "stream": a_stream,
        },
        b_options={
            "point": b_point,
            "fps": b_fps,
            "rotate": b_rotate,
            "pixel_aspect": b_pixel_aspect,
            "stream": b_stream,
        },
        report=bool(report),
    )
    if report:
        write_private_file(report, (reply.pop("report") or "").encode())
    output.print_result(reply, as_json, f"{reply['verbal']}. Gait alone is not proof.")
    if not as_json:
        output.print_listing(
            [reply], False, ("distance", "false_match_probability", "log10_likelihood_ratio", "bounded")
        )

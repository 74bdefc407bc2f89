"""`gaitdef cameras`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gaitdef.cli import output
from gaitdef.cli.options import Budget, PixelAspect, Rotate, SecretUrl, Stream, read_url_option
from gaitdef.cli.output import AsJson, CommandError
from gaitdef.service.vocabulary import DEFAULT_BUDGET, DEFAULT_GALLERY

Region = Annotated[str | None, typer.Option(help="Watch only LEFT,TOP,RIGHT,BOTTOM, in pixels.")]
Line = Annotated[
    str | None, typer.Option(help="A door line, X1,Y1,X2,Y2. From its left to its right, seen from X1,Y1, is `in`.")
]

app = typer.Typer(help="Watch live cameras: RTSP, or MJPEG or HLS over HTTP.", no_args_is_help=True)


@app.command()
def add(
    name: str,
    url: SecretUrl,
    gallery: Annotated[str, typer.Option("--gallery", "-g")] = DEFAULT_GALLERY,
    region: Region = None,
    line: Line = None,
    budget: Budget = DEFAULT_BUDGET,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    as_json: AsJson = False,
) -> None:
    """Start watching a camera, or replace its settings."""
    from gaitdef.cli.connection import create_client

    camera = create_client().set_camera(
        name,
        read_url_option(url),
        gallery=gallery,
        region=parse_pixels(region, "--region"),
        line=parse_pixels(line, "--line"),
        budget=budget,
        rotate=rotate,
        pixel_aspect=pixel_aspect,
        stream=stream,
    )
    output.print_result(camera, as_json, f"Added {name}. `gaitdef cameras list` shows whether it has connected.")


@app.command()
def edit(
    name: str,
    url: Annotated[str | None, typer.Option(help="Give - to read it from standard input.")] = None,
    gallery: Annotated[str | None, typer.Option("--gallery", "-g")] = None,
    region: Annotated[str | None, typer.Option(help="LEFT,TOP,RIGHT,BOTTOM in pixels, or none.")] = None,
    line: Annotated[str | None, typer.Option(help="X1,Y1,X2,Y2 in pixels, or none.")] = None,
    budget: Annotated[float | None, typer.Option(help="The accepted number of false sightings a day.")] = None,
    rotate: Rotate = None,
    pixel_aspect: PixelAspect = None,
    stream: Stream = None,
    as_json: AsJson = False,
) -> None:
    """Change some of a camera's settings, and keep the others."""
    from gaitdef.cli.connection import create_client

    settings = {"url": url and read_url_option(url), "gallery": gallery, "budget": budget}
    settings |= {"rotate": rotate, "pixel_aspect": pixel_aspect, "stream": stream}
    changes: dict[str, Any] = {field: value for field, value in settings.items() if value is not None}
    for field, text in (("region", region), ("line", line)):
        if text is not None:
            changes[field] = parse_pixels(text, f"--{field}")
    output.print_result(create_client().update_camera(name, **changes), as_json, f"Changed {name}.")


def parse_pixels(text: str | None, option: str) -> list[int] | None:
    """The numbers of `--region` or `--line`, or None for `none`. The service checks their values."""
    try:
        return [int(number) for number in text.split(",")] if text and text != "none" else None
    except ValueError:
        raise CommandError(f"{option} takes four whole numbers, separated by commas.") from None


@app.command()
def picture(
    name: str, file: Annotated[Path, typer.Argument(help="The JPEG to write.")], as_json: AsJson = False
) -> None:
    """Save the camera's present picture, from which to choose --region and --line."""
    from gaitdef.cli.connection import create_client

    file.write_bytes(create_client().read_camera_picture(name))
    output.print_result({"picture": str(file)}, as_json, f"Wrote {file}.")


@app.command("list")
def list_cameras(as_json: AsJson = False) -> None:
    """List the cameras, with their state, rate and lag."""
    from gaitdef.cli.connection import create_client

    count_columns = ("tracks", "expected_false_sightings_per_day", "extrapolated")
    columns = ("camera", "gallery", "url", "state", "fps", "shed_fps", "lag", *count_columns, "detail")
    output.print_listing(create_client().list_cameras(), as_json, columns)


@app.command()
def remove(name: str, as_json: AsJson = False) -> None:
    """Stop watching a camera. Its sightings stay."""
    from gaitdef.cli.connection import create_client

    create_client().remove_camera(name)
    output.print_result({"removed": name}, as_json, f"Removed {name}.")

"""`gaitdef demo`: a temporary service with synthetic walkers in it."""

import secrets
import signal
import socket
import tempfile
import threading
import time
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gaitdef.cli import output
from gaitdef.cli.output import AsJson, CommandError

if TYPE_CHECKING:
    from fastapi import FastAPI

# Drawn walkers are more alike than people are, so these were picked, by number, for being distinct.
ENROLLED = {"ada": 47, "ben": 2, "chloe": 86, "dev": 133, "eli": 35}
_IMPOSTOR_NUMBER, _UNENROLLED_NUMBER = 14, 73


def demo(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the console in a browser.")] = True,
    once: Annotated[bool, typer.Option("--once", help="Exit after the two searches.")] = False,
    as_json: AsJson = False,
) -> None:
    """Try it out on synthetic walkers. Nothing is kept, and your own galleries are not touched."""
    output.print_result({"step": "start"}, as_json, "Starting a throwaway service. Its walkers are synthetic drawings.")
    from pydantic import SecretStr

    from gaitdef.cli.connection import load_settings
    from gaitdef.client import Client
    from gaitdef.service.api.app import create_app
    from gaitdef.service.settings import Settings

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the temporary directory is removed
    key, user_settings = secrets.token_urlsafe(24), load_settings()
    with tempfile.TemporaryDirectory(prefix="gaitdef-demo-") as directory:
        # Built without the environment, which may name the user's real database.
        settings = Settings.model_construct(
            data_dir=Path(directory, "data"),
            api_key=SecretStr(key),
            model=user_settings.model,
            video_models=user_settings.video_models,
            device=user_settings.device,
        )
        app = create_app(settings)
        with serve_in_background(app, port) as url:
            client = Client(url, key)
            for subject, person in ENROLLED.items():
                client.enrol(subject, _encode_mask_video(person, 0), name=subject.title())
            message = f"Enrolled {', '.join(ENROLLED)}, each from one video of silhouettes."
            output.print_result({"step": "enrol", "subjects": list(ENROLLED)}, as_json, message)

            samples = app.state.samples
            for name, (person, take) in {
                "ada-again.mp4": (ENROLLED["ada"], 1),
                "stranger.mp4": (_IMPOSTOR_NUMBER, 0),
                "newcomer.mp4": (_UNENROLLED_NUMBER, 0),
                "newcomer-again.mp4": (_UNENROLLED_NUMBER, 1),
            }.items():
                samples[name] = _encode_mask_video(person, take)
                Path(directory, name).write_bytes(samples[name])
            for name in list(samples)[:2]:
                reply = client.identify(samples[name])
                decision = f"match, {reply['subject']}" if reply["subject"] else f"unknown, {reply['reason']}"
                output.print_result({"step": "identify", "path": name, **reply}, as_json, f"{name}: {decision}")
            if once:
                return

            console_url = f"{url}/#key={key}"
            output.print_result(
                {"step": "ready", "console": console_url, "samples": directory}, as_json, f"Console: {console_url}"
            )
            if not as_json:
                print(f"Sample videos: {directory}\nFor other commands: export GAITDEF_URL={url} GAITDEF_API_KEY={key}")
                print("The samples are silhouettes. To see people found in footage, give the console your own video.")
                print("Press Ctrl-C to stop and erase it all.", flush=True)
            if browser:
                webbrowser.open(console_url)
            signal.pause()


def _encode_mask_video(person: int, take: int) -> bytes:
    """Returns a silhouette video of `person`, because the detector does not reliably detect synthetic drawings."""
    from gaitdef.model import synthetic
    from gaitdef.model.video.encoding import encode_rgb_video

    return encode_rgb_video(synthetic.render_walk(person, frames=75, take=take)[..., None].repeat(3, -1))


@contextmanager
def serve_in_background(app: FastAPI, port: int) -> Iterator[str]:
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, lifespan="on", ws="none", log_level="warning", access_log=False))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise CommandError("The demo's service did not start. The cause is above.")
                time.sleep(0.02)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        except KeyboardInterrupt:
            pass
        finally:
            server.should_exit = True
            thread.join()

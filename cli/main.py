"""The `gaitdef` command. Anything slow to import is imported by the command that needs it."""

import atexit
import gc
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from gaitdef.cli.options import FastParsing, UploadCommand
from gaitdef.cli.output import CommandError, print_error
from gaitdef.gallery.errors import GalleryError
from gaitdef.model.errors import ModelError, WalkError
from gaitdef.training.errors import DataError
from gaitdef.uploads import UploadError

_TRAINING_EXTRA = ("matplotlib", "onnx", "onnxruntime", "onnxscript", "tensorboard")

# Each command's function or `Typer`, as `module.attribute` in this package, in the order of `--help`.
COMMANDS = {
    "serve": "admin.serve",
    "doctor": "admin.doctor",
    "demo": "demo.demo",
    "enroll": "walks.enroll",
    "enrol": "walks.enroll",
    "enroll-tree": "bulk.enroll_tree",
    "identify": "walks.identify",
    "verify": "walks.verify",
    "tracks": "walks.tracks",
    "compare": "walks.compare",
    "search": "jobs.search",
    "sightings": "events.sightings",
    "inspect": "inspection.inspect",
    "download": "videos.download",
    "audit": "admin.audit",
    "trial": "trial.trial",
    "train": "training.train",
    "evaluate": "training.evaluate",
    "calibrate": "training.calibrate",
    "export": "training.export",
    "jobs": "jobs.app",
    "cameras": "cameras.app",
    "reviews": "reviews.app",
    "webhooks": "events.webhooks_app",
    "gallery": "galleries.app",
    "keys": "admin.keys_app",
    "traces": "traces.app",
}
_HIDDEN_COMMANDS = {"enrol"}


class LazyGroup(FastParsing, TyperGroup):
    """Imports and builds only the command that is run."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # An unknown name loads every command, so that Typer can suggest a similar one.
        parent = typer.Typer(rich_markup_mode=None)
        for name in [cmd_name] if cmd_name in COMMANDS else COMMANDS:
            module_name, attribute = COMMANDS[name].split(".")
            target = getattr(import_module(f"gaitdef.cli.{module_name}"), attribute)
            if isinstance(target, typer.Typer):
                parent.add_typer(target, name=name)
            else:
                command_class = UploadCommand if module_name == "walks" else TyperCommand
                parent.command(name, cls=command_class, hidden=name in _HIDDEN_COMMANDS)(target)
        self.commands.update(typer.main.get_group(parent).commands)
        return super().get_command(ctx, cmd_name)


app = typer.Typer(
    cls=LazyGroup,
    help="Gait identification: video or silhouettes in, a name or 'unknown' out.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they can print local variables, such as keys
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("gaitdef"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Stop httpx from importing its own command line, which is optional and takes longer to load than httpx itself.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    atexit.register(gc.freeze)  # skips the full collections at exit, which take a tenth of a short command's time
    try:
        app(prog_name="gaitdef")
    except ModuleNotFoundError as error:
        if error.name not in _TRAINING_EXTRA:
            raise
        print_error(f"{error}. This command needs the training extra: in the checkout, run pip install '.[training]'.")
        sys.exit(1)
    except Exception as error:
        from gaitdef.client import GaitdefError

        if not isinstance(
            error,
            (
                CommandError,
                DataError,
                GaitdefError,
                GalleryError,
                ModelError,
                UploadError,
                WalkError,
                OSError,
                UnicodeError,
            ),
        ):
            raise
        print_error(str(error))
        sys.exit(1)

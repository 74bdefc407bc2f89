"""The types that decoders yield, and the errors that they raise."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gaitdef.model.errors import WalkError


class Frames(NamedTuple):
    """One frame, or a block of frames that are small enough to process together."""

    pixels: NDArray[Any]  # (N, H, W) or (N, H, W, channels), in the file's own type and levels
    seconds: float | None = None  # the presentation time, if the file gives one
    name: str | None = None  # the name to sort the frame by; None keeps the file's order
    aspect: float = 1.0  # a pixel's width over its height
    indices: NDArray[Any] | None = None  # (N, H, W) palette indices, for an image with a colour palette
    is_lossy: bool = False  # compression has blurred the levels, so they cannot be labels
    is_video: bool = False
    is_chosen: bool = False  # the decoder has already picked the person whom `label` names


class Timing(NamedTuple):
    """A frame rate or timestamps given explicitly, in the request or beside the masks in a file."""

    fps: float | None = None
    timestamps: Sequence[float] | None = None


class Metadata(NamedTuple):
    """A JSON upload's other top-level fields. The service takes options such as `expires_at` from them."""

    fields: Mapping[str, object]


Decoded = Iterator[Frames | Timing | Metadata]


class UnrelatedFileError(WalkError):
    """A file that is not a walk. It is refused if it is sent alone, and skipped if it accompanies masks."""


def create_damaged_error(kind: str) -> WalkError:
    return WalkError("unreadable_file", f"The {kind} is damaged or cut short. Save or send it again.")


@contextmanager
def translate_decoder_errors(kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Report a library's `errors` as a damaged file, without their text, which may quote the upload.

    Put only calls to the library inside, so that a fault in our own code is never blamed on the file.
    """
    try:
        yield
    except WalkError:
        raise
    except errors as error:
        raise create_damaged_error(kind) from error

"""Errors that the user can correct. Each message names the cause and the remedy."""

from typing import Literal

Purpose = Literal["identify", "enrol"]  # the operation that a walk is checked for. Enrolment is stricter


class WalkError(ValueError):
    """The input is not a usable walk. `code` is stable, and part of the HTTP contract."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code, self.detail = code, detail

    def __str__(self) -> str:
        return self.detail


class PassError(WalkError):
    """An error in a pass's masks. `masks` is the remedy for a mask upload, and `video` for ordinary video."""

    def __init__(self, code: str, cause: str, *, masks: str, video: str) -> None:
        super().__init__(code, f"{cause} {masks}")
        self.video_detail = f"{cause} {video}"


class ModelError(ValueError):
    """The model file or the device cannot be used."""


class VideoModelError(ModelError):
    """The models that find people in ordinary video are unavailable. Masks do not need them."""


class CameraError(Exception):
    """A live camera cannot be read. The message gives the cause, and never the URL, which may hold a password."""

    def __init__(self, detail: str, code: str = "camera_unreachable") -> None:
        super().__init__(detail)
        self.code, self.detail = code, detail

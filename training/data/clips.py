"""Reads one labelled clip as the service reads an upload, and segments each video only once.

A video's masks are cached under a key that is derived from the video's own bytes. Without the video, the entry can be
neither found nor decrypted, so erasing the video erases its masks too.
"""

import base64
import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken
from platformdirs import user_cache_path
from pydantic import BaseModel, ConfigDict, TypeAdapter

from gaitdef.model.decode.files import Parts, get_single_video
from gaitdef.model.errors import Purpose, WalkError
from gaitdef.model.passes import Pass, build_video_pass, require_one_person
from gaitdef.model.request import ReadRequest, VideoOptions
from gaitdef.model.silhouette.walk import PREPROCESSING
from gaitdef.model.upload import read_passes
from gaitdef.model.video.models import SEGMENTER_NAME, VideoModels

_CACHE_SECONDS = 30 * 86_400  # since an entry was last used


class ClipPass(BaseModel):
    """One pass of a clip, without its pictures."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    walk: bytes | None = None  # from `Walk.to_bytes`. None if the service would not search for it
    refusal: tuple[str, str] | None = None  # the code and detail, if `walk` is None
    can_enrol: bool = False  # it also passes the stricter checks of an enrolment
    start: float = 0
    end: float = 0
    track_index: int | None = None
    same_clothes: frozenset[int] = frozenset()


_PASS_LIST = TypeAdapter(list[ClipPass])


@dataclass(frozen=True)
class ClipReader:
    options: VideoOptions = VideoOptions()  # noqa: RUF009 - it is frozen
    models_directory: Path | None = None

    def read_clip(self, parts: Parts) -> list[ClipPass]:
        """Raises WalkError if `parts` are unreadable, or if they show two people at once."""
        if (video := get_single_video(parts)) is None:
            return self._read_uncached(parts, ReadRequest(fps=self.options.fps))
        request = ReadRequest(**vars(self.options))
        settings = repr((version("gaitdef"), SEGMENTER_NAME, PREPROCESSING, request))
        # This must not be derivable from the video's SHA-256, which the audit log keeps.
        digest = hashlib.blake2b(video, key=hashlib.blake2b(settings.encode()).digest()).digest()
        cipher, path = Fernet(base64.urlsafe_b64encode(digest[:32])), _get_cache_directory() / digest[48:].hex()
        with suppress(OSError, InvalidToken):
            passes = _PASS_LIST.validate_json(cipher.decrypt(path.read_bytes()))
            path.touch()
            return passes
        passes = self._read_uncached(parts, request)
        with suppress(OSError):  # a full or read-only disk only loses the cache. A partial entry fails to decrypt
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.write_bytes(cipher.encrypt(_PASS_LIST.dump_json(passes)))
        return passes

    def _read_uncached(self, parts: Parts, request: ReadRequest) -> list[ClipPass]:
        def read_for(purpose: Purpose) -> list[Pass]:
            return read_passes(parts, replace(request, purpose=purpose), _get_video_models(self.models_directory))

        def read_as_probe(walk_pass: Pass) -> Pass:
            if walk_pass.walk:
                return walk_pass
            if walk_pass.detections:  # checked again without a second segmentation
                return replace(walk_pass, outcome=build_video_pass(walk_pass.detections, "identify").outcome)
            return read_for("identify")[0]

        try:
            passes = read_for("enrol")
        except WalkError as error:
            if error.code != "no_person":
                raise
            return [ClipPass(refusal=(error.code, error.detail))]
        return _convert_passes(passes, list(map(read_as_probe, passes)))


def _convert_passes(passes: list[Pass], probes: list[Pass]) -> list[ClipPass]:
    """`passes` were read for enrolment, and `probes` are the same passes under the looser checks of a search."""
    try:
        require_one_person(probes)
    except WalkError as error:
        detail = "Two people are in view at once, so the label is ambiguous. Cut the clip to one person."
        raise WalkError(error.code, detail) from None
    return [
        ClipPass(
            walk=probe.walk.to_bytes() if probe.walk else None,
            can_enrol=walk_pass.walk is not None,
            refusal=(probe.refusal.code, probe.refusal.detail) if probe.refusal else None,
            start=probe.start,
            end=probe.end,
            track_index=probe.track_index,
            same_clothes=probe.same_clothes,
        )
        for walk_pass, probe in zip(passes, probes, strict=True)
    ]


def prune_cache() -> None:
    """Deletes entries that have not been used lately, and the unencrypted masks of releases up to 0.5.0."""
    with suppress(OSError):
        for path in user_cache_path("gaitdef").glob("[0-9a-f]" * 32 + "*.npz"):
            path.unlink(missing_ok=True)
        for path in _get_cache_directory().glob("*"):
            if path.stat().st_mtime < time.time() - _CACHE_SECONDS:
                path.unlink(missing_ok=True)


def _get_cache_directory() -> Path:
    return user_cache_path("gaitdef") / "passes"


@cache
def _get_video_models(directory: Path | None) -> VideoModels:
    """One instance for each process."""
    return VideoModels(directory)

"""The directory that holds jobs' recordings. Each file is named after its job, and only its owner can read it."""

import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from gaitdef.gallery.errors import GalleryError
from gaitdef.model.decode.limits import check_recording
from gaitdef.model.errors import WalkError
from gaitdef.model.request import VideoOptions
from gaitdef.service.settings import Settings

if TYPE_CHECKING:
    from gaitdef.model.decode.source import Region
    from gaitdef.model.decode.video import VideoFile

_RESERVED_BYTES = 256 << 20  # left free, so that a recording never fills the database's disk
_JOB_ID = re.compile(r"[0-9a-f]{32}")


class Recordings:
    def __init__(self, settings: Settings) -> None:
        self._directory = settings.recordings
        # A file that is being uploaded has no job yet, but is written to at least this often.
        self._abandon_timeout = 3 * settings.stall_timeout

    def path(self, job_id: str) -> Path:
        return self._directory / job_id

    @contextmanager
    def create_file(self, job_id: str) -> Iterator[BinaryIO]:
        """A new file, which is deleted if the block fails."""
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with open(self.path(job_id), "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                yield file
        except BaseException:
            self.delete(job_id)
            raise

    def open_video(self, job_id: str, options: VideoOptions, region: Region | None = None) -> VideoFile:
        """Raises WalkError if the recording is missing, is not a readable video, or states that it is too long."""
        from gaitdef.model.decode.video import VideoFile  # FFmpeg is slow to load

        if not (path := self.path(job_id)).exists():
            raise WalkError(
                "recording_missing", "The recording is gone. Send it again. Replicas must share GAITDEF_RECORDINGS_DIR."
            )
        with ExitStack() as stack:
            video = stack.enter_context(closing(VideoFile(path.open("rb"), options, region)))
            check_recording(0 if options.fps else video.stated_seconds)
            stack.pop_all()
        return video

    def check_free_space(self, size: int) -> None:
        if shutil.disk_usage(self._directory).free < size + _RESERVED_BYTES:
            raise GalleryError("storage_full", "The disk has no room for the recording. Let jobs end, or free space.")

    def delete(self, job_id: str) -> None:
        self.path(job_id).unlink(missing_ok=True)

    def delete_abandoned(self, unfinished_job_ids: Collection[str]) -> None:
        """Delete the files that a killed process, or an erased gallery, has left without a job."""
        for file in self._directory.glob("*"):
            if _JOB_ID.fullmatch(file.name) and file.name not in unfinished_job_ids:
                with suppress(FileNotFoundError):
                    if time.time() - file.stat().st_mtime > self._abandon_timeout:
                        file.unlink()

"""Video files, in memory or on disk: their limits, their missing parts, and reading them as masks."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from io import SEEK_END, BytesIO
from itertools import batched
from typing import Any, BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.decode.frame import Frames, create_damaged_error
from gaitdef.model.decode.levels import FootageError, is_mask
from gaitdef.model.decode.limits import MAX_FRAME_PIXELS, MAX_FRAMES, Budget, check_frame, check_frames
from gaitdef.model.decode.source import (
    Frame,
    FrameSource,
    Position,
    ReceivedPacket,
    Region,
    get_exact_duration,
    open_container,
)
from gaitdef.model.errors import WalkError
from gaitdef.model.mask_format import COVERAGE_THRESHOLD
from gaitdef.model.request import VideoOptions

_MASK_BATCH_SIZE = 8  # frames, of which the first and the last are tested for being masks
_MIN_RECORDING_YEAR = 2001  # a recorder whose clock was never set writes 1904, 1970 or 2000
_DURATION_TOLERANCE = 0.5  # seconds


class VideoFile:
    """One pass over a seekable `file`, which it closes. Raises WalkError if the file holds no readable video."""

    def __init__(self, file: BinaryIO, options: VideoOptions | None = None, region: Region | None = None) -> None:
        with ExitStack() as stack:
            self._file, self._byte_count = stack.enter_context(file), file.seek(0, SEEK_END)
            file.seek(0)
            header = file.read(8)
            file.seek(0)
            self._container = container = stack.enter_context(open_container(file))
            self._source = FrameSource(container, options or VideoOptions(), region)
            self._codec = self._source.stream.codec_context
            if not self._codec.width:  # FFmpeg hides a size that is past `max_pixels`
                raise WalkError(
                    "unreadable_file",
                    f"The video is damaged, or its frames are over {MAX_FRAME_PIXELS:,} pixels. Export it again.",
                )
            check_frame(self._codec.height, self._codec.width, "video")
            self.close = stack.pop_all().close
        self._exact_seconds = get_exact_duration(header, container, self._source.stream)
        # FFmpeg estimates the duration of a format without a header from timestamps or bit rate, which is unreliable.
        is_stated = container.duration_estimation_method == "stream"
        self.stated_seconds = self._exact_seconds or is_stated * (container.duration or 0) / av.time_base
        self._read_seconds = 0.0  # the end of the latest packet, on the file's own clock
        self._read_bytes = self._packet_count = 0
        self._has_corrupt_packet = self._has_demuxer_error = False

    @property
    def recorded_at(self) -> float | None:
        """The Unix time of the recording, if the file states one."""
        with suppress(KeyError, ValueError):
            created = datetime.fromisoformat(self._container.metadata["creation_time"])
            if created.year >= _MIN_RECORDING_YEAR:
                return created.replace(tzinfo=created.tzinfo or UTC).timestamp()
        return None

    @property
    def progress(self) -> float:
        return min(self._read_bytes / self._byte_count, 1)

    def read_frames(self, after: Position | None = None) -> Iterator[Frame]:
        """Yields the frames that follow `after`, and skips what cannot be decoded."""
        return self._source.read_frames(self._demux(), after)

    def estimate_missing_seconds(self, decoded_seconds: float) -> float:
        """The length of the truncated or unreadable end of the file, after `read_frames` gave `decoded_seconds`."""
        if self.stated_seconds:
            missing_seconds = self.stated_seconds - self._read_seconds
        else:
            missing_seconds = decoded_seconds * (1 / self.progress - 1) if self.progress else 0
        missing_seconds = max(missing_seconds, 0) + self._source.undecoded_seconds
        return missing_seconds if missing_seconds > _DURATION_TOLERANCE else 0

    def count_frames(self, data: bytes) -> int:
        """Raises WalkError, without decoding, if the file, whose content is `data`, is too long for an upload."""
        frame_count = self._source.stream.frames
        if not 0 < frame_count <= MAX_FRAMES:  # many headers have no count, or a placeholder
            frame_count = 0
            with open_container(BytesIO(data)) as container, suppress(av.FFmpegError):
                for packet in container.demux(container.streams[self._source.stream.index]):
                    frame_count += bool(packet.size)
                    check_frames(frame_count)
        check_frames(frame_count, frame_count * self._codec.height * self._codec.width)
        return frame_count

    def read_intact_frames(self, budget: Budget) -> Iterator[Frame]:
        """Yields frames within `budget`. Raises WalkError for missing data, because an upload's reply lists no gaps.

        A recorder cuts an excerpt from its stream at any byte, so a file with no exact duration may have broken ends.
        """
        source, is_excerpt, frame, rejected_at_start = self._source, not self._exact_seconds, None, None
        for frame in self.read_frames():
            budget.spend(frame.decoded.height, frame.decoded.width, kind="video")
            check_frames(self._packet_count)
            if rejected_at_start is None:
                rejected_at_start = source.rejected_packet_count * is_excerpt
            if source.rejected_packet_count > rejected_at_start + is_excerpt:
                raise create_damaged_error("video")
            yield frame
        # In an excerpt, FFmpeg also marks a packet as corrupt where two intact segments were joined.
        if frame is None or (not is_excerpt and (self._has_corrupt_packet or source.rejected_packet_count)):
            raise create_damaged_error("video")
        if (self._has_demuxer_error or not is_excerpt) and self.estimate_missing_seconds(frame.seconds):
            raise create_damaged_error("video")

    def read_masks(self, budget: Budget) -> Iterator[Frames]:
        """Raises FootageError at the first frames that are not masks. Footage may open on a black screen or a title."""
        for batch in batched(self.read_intact_frames(budget), _MASK_BATCH_SIZE, strict=False):
            if _is_footage(_to_levels(batch[0])) or _is_footage(_to_levels(batch[-1])):
                raise FootageError(is_video=True)
            for frame in batch:
                aspect = frame.converter.pixel_aspect
                yield Frames(
                    _to_levels(frame)[None],
                    frame.timestamp if self._source.has_clock else None,
                    aspect=1 / aspect if frame.converter.is_transposed else aspect,
                    is_lossy=self._codec.codec.lossy,
                    is_video=True,
                )

    def holds_masks(self) -> bool:
        """Whether the whole file is masks, within an upload's limits, and not blank."""
        with suppress(WalkError):
            return max(int(np.ptp(block.pixels)) for block in self.read_masks(Budget())) >= COVERAGE_THRESHOLD
        return False

    def _demux(self) -> Iterator[ReceivedPacket]:
        stream = self._source.stream
        try:
            # Every stream is read, because the header's duration and the file's size include the others.
            for packet in self._container.demux():
                if packet.size:
                    self._read_bytes = max(self._read_bytes, (packet.pos or self._read_bytes) + packet.size)
                if packet.size and (packet.stream is stream or not self._exact_seconds):
                    ticks = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                    self._read_seconds = max(self._read_seconds, float(ticks * (packet.time_base or 0)))
                if packet.stream is stream:
                    self._packet_count += bool(packet.size)
                    self._has_corrupt_packet |= packet.is_corrupt
                    yield packet, None
        except av.FFmpegError:  # some demuxers also raise at an index that follows the last frame
            self._has_demuxer_error = True
            yield av.Packet(), None  # flushes the decoder


def read_mask_video(data: bytes, budget: Budget, options: VideoOptions | None = None) -> Iterator[Frames]:
    with closing(VideoFile(BytesIO(data), options)) as video:
        video.count_frames(data)
        yield from video.read_masks(budget)


def _to_levels(frame: Frame) -> NDArray[Any]:
    """Grey, or RGBA if the video has transparency, which may be what marks the person."""
    has_alpha = any(component.is_alpha for component in frame.decoded.format.components)
    return frame.converter.convert(frame.decoded, "rgba" if has_alpha else "gray", None)


def _is_footage(levels: NDArray[Any]) -> bool:
    if levels.ndim == 2:
        return not is_mask(levels)
    return bool(levels[..., 3].min() == 255) and not is_mask(levels[..., :3].max(-1))

"""Reads a recording's header, and joins a recorder's short segments so that no pass is cut in two."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
from av.container import InputContainer

from gaitdef.model.decode.source import open_container, select_stream
from gaitdef.model.decode.video import VideoFile
from gaitdef.model.errors import WalkError
from gaitdef.model.request import VideoOptions

_UNSET_CLOCK_YEAR = 2000  # a Dahua recorder's, after it has lost power


class Header(NamedTuple):
    seconds: float = 0
    local_time: datetime | None = None  # of the first frame, on the recorder's own clock
    stream_format: object = None  # equal for files that can be joined. None if this one cannot


def read_header(path: Path, stream_index: int | None) -> Header:
    """An empty header if `path` is not a readable video. The service then gives the cause."""
    with suppress(WalkError, av.FFmpegError, OSError), _open_video(path) as container:
        stream, seconds = select_stream(container, stream_index), (container.duration or 0) / av.time_base
        if container.format.name == "dhav":  # its timestamps count from 1970 in local time
            start_seconds = float((stream.start_time or 0) * (stream.time_base or 0))
            local_time = datetime.fromtimestamp(start_seconds, UTC).replace(tzinfo=None)
            return Header(seconds, local_time if local_time.year > _UNSET_CLOCK_YEAR else None)
        if "mp4" in container.format.name and len(container.streams.video) == 1 and stream.duration:
            codec = stream.codec_context
            stream_format = (codec.name, codec.extradata, codec.width, codec.height, stream.time_base)
            return Header(float(stream.duration * (stream.time_base or 0)), None, stream_format)
        return Header(seconds)
    return Header()


def read_creation_time(path: Path, stream_index: int | None) -> datetime | None:
    """The time that the service uses for a job without `recorded_at`."""
    with suppress(WalkError, OSError), closing(VideoFile(path.open("rb"), VideoOptions(stream=stream_index))) as video:
        return datetime.fromtimestamp(video.recorded_at, UTC) if video.recorded_at else None
    return None


def join_segments(paths: Sequence[Path], output_file: BinaryIO) -> list[float] | None:
    """Copies the video packets of `paths` into one MP4, and returns the seconds at which each begins in it.

    Returns None if one is damaged, or `output_file` cannot be written. Their `Header.stream_format` must be equal.
    """
    offsets, end_ticks = list[float](), 0
    with suppress(WalkError, av.FFmpegError, OSError, ValueError):
        with av.open(output_file, "w", "mp4") as output:
            for path in paths:
                with _open_video(path) as container:
                    stream = container.streams.video[0]
                    if not offsets:
                        output.add_stream_from_template(stream, opaque=True)
                    offsets.append(float(end_ticks * (stream.time_base or Fraction())))
                    end_ticks = _copy_packets(container, output, end_ticks)
        return offsets
    return None


def _copy_packets(container: InputContainer, output: av.container.OutputContainer, start_ticks: int) -> int:
    """Appends the video of `container` at `start_ticks`, and returns its end. Raises ValueError if it is incomplete."""
    stream, shift, end_ticks, packet_count = container.streams.video[0], None, start_ticks, 0
    for packet in container.demux(stream):
        if packet.dts is None or packet.pts is None:  # the empty packet that ends the stream
            continue
        if packet.is_corrupt or packet.is_discard or (shift is None and not packet.is_keyframe):
            raise ValueError("the segment does not consist of whole frames")
        shift = start_ticks - packet.pts if shift is None else shift
        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, output.streams.video[0]
        end_ticks, packet_count = max(end_ticks, packet.pts + (packet.duration or 1)), packet_count + 1
        output.mux(packet)
    if packet_count < stream.frames:
        raise ValueError("the segment is truncated")
    return end_ticks


@contextmanager
def _open_video(path: Path) -> Iterator[InputContainer]:
    with path.open("rb") as file, open_container(file) as container:
        yield container

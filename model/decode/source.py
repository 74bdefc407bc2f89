"""The one frame source for uploads, recordings and cameras: packets in; timed, progressive, upright frames out."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from io import BytesIO
from itertools import chain, groupby
from typing import Any, BinaryIO, NamedTuple

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.filter import Graph
from av.stream import Disposition
from av.video.reformatter import ColorRange, VideoReformatter
from numpy.typing import NDArray

from gaitdef.model.concurrency import checkpoint
from gaitdef.model.decode.frame import UnrelatedFileError, translate_decoder_errors
from gaitdef.model.decode.limits import FFMPEG_MAX_PIXELS, check_aspect
from gaitdef.model.decode.timeline import DEFAULT_FPS, Timeline, move_earliest_first, needs_lookahead
from gaitdef.model.errors import WalkError
from gaitdef.model.request import VideoOptions

# The decoders that may run on an upload. FFmpeg has hundreds more, for games, text art and still images.
_CODECS = (
    *("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg1video", "mpeg2video", "mpeg4", "h263", "flv", "theora"),
    *("msmpeg4", "msmpeg4v2", "wmv1", "wmv2", "wmv3", "vc1", "mjpeg", "dvvideo", "prores", "dnxhd"),
    *("ffv1", "huffyuv", "ffvhuff", "utvideo", "png", "qtrle", "rawvideo"),
)
DECODER_OPTIONS = {"max_pixels": FFMPEG_MAX_PIXELS, "codec_whitelist": ",".join(_CODECS)}
# libavformat's overflow correction adds 26.5 hours to the timestamps after a clock reset. `Timeline` handles both.
DEMUXER_OPTIONS = {"max_streams": "16", "correct_ts_overflow": "0", **DECODER_OPTIONS}
# FFmpeg opens every file and URL through a protocol. With none allowed, a playlist can lead it nowhere.
_OPTIONS = {"protocol_whitelist": "none", **DEMUXER_OPTIONS}
_AUXILIARY = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image | Disposition.dependent

Image = NDArray[np.uint8]  # (H, W, 3) RGB, upright and with square pixels
Region = tuple[int, int, int, int]  # left, top, right and bottom, in the upright picture's pixels
ReceivedPacket = tuple["av.Packet[Any]", float | None]  # with its Unix time of arrival, if it came from a camera

SUFFICIENT_FPS = 24  # a faster camera's extra frames would never reach the network
_DECODER_THREADS = 2
_MAX_PENDING_PACKETS = 64  # whose frames the decoder may still hold
_MAX_LOOKAHEAD_BYTES = 256 << 20
_PLANAR_FORMATS = {f"yuv{range_flag}{layout}p" for range_flag in ("", "j") for layout in (420, 422, 444)}


def is_recognised(data: bytes) -> bool:
    """Whether FFmpeg knows the format, even if the file is too damaged to open."""
    try:
        av.open(BytesIO(data), "r", options={**_OPTIONS, "format_whitelist": "none"}).close()
    except av.FFmpegError as error:
        # No format is allowed, so FFmpeg stops once it has probed. A format that it knows gives ArgumentError.
        return isinstance(error, av.ArgumentError)
    return True


def open_container(file: BinaryIO) -> InputContainer:
    with translate_decoder_errors("video", av.FFmpegError):
        try:
            return av.open(file, "r", options=_OPTIONS)
        except av.FFmpegError as error:
            file.seek(0)
            if b"\0" in file.read(1024):
                raise
            raise UnrelatedFileError(
                "unsupported_format", "The file is text, such as a playlist, and holds no video. Send the video itself."
            ) from error


def select_stream(container: InputContainer, stream_index: int | None) -> av.VideoStream:
    """The video stream at `stream_index`, or the only one if that is None. Cover art and thumbnails are not counted."""
    streams = [stream for stream in container.streams.video if not stream.disposition & _AUXILIARY]
    if len(streams) > 1 and stream_index is None:
        raise WalkError(
            "several_streams",
            f"The video has {len(streams)} video streams, as when a recorder exports several cameras. "
            f"Give `stream`, from 0 to {len(streams) - 1}, and send it once for each.",
        )
    streams = streams or list(container.streams.video[:1])  # a photograph, which the caller refuses as such
    if streams and (stream_index or 0) >= len(streams):
        raise WalkError(
            "invalid_video_option", f"`stream` is {stream_index}, but the last video stream is {len(streams) - 1}."
        )
    if not streams or (stream := streams[stream_index or 0]).codec_context is None:
        raise UnrelatedFileError(
            "unsupported_format", "The file holds no video that can be decoded. Send H.264 or FFV1."
        )
    if (codec := stream.codec_context.name) not in _CODECS:
        raise UnrelatedFileError("unsupported_format", f"The {codec} codec is not read. Send H.264 or FFV1.")
    return stream


def get_exact_duration(file_header: bytes, container: InputContainer, stream: av.VideoStream) -> float:
    """The seconds that a complete copy of `stream` is certain to reach, or 0 if the format does not say."""
    match container.format.name.partition(",")[0]:
        case "mov":
            return float((stream.duration or 0) * (stream.time_base or 0))
        case "matroska" if len(container.streams) == 1:  # otherwise the duration may be the audio's
            return (container.duration or 0) / av.time_base
        case "avi" if file_header[4:8] != b"\xff" * 4:  # an AVI that was written to a pipe has placeholder sizes
            # For a truncated AVI, FFmpeg shortens the duration but keeps the frame count.
            return float(stream.frames * (stream.time_base or 0))
    return 0


class Position(NamedTuple):
    """Where to resume a file. It counts packets, as timestamps may be missing or repeat. Jobs store it by name."""

    keyframe: int = 0  # the index of a packet from which decoding can restart
    packet: int = -1  # the index of the latest frame's packet
    seconds: float = Timeline().seconds
    offset: float = Timeline().offset
    interval: float = Timeline().interval


class Converter:
    """Converts one stream's frames to upright arrays, on one thread. It reuses FFmpeg's scalers between frames."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: float, rotate: int, region: Region | None) -> None:
        self.pixel_aspect, self.region = pixel_aspect, region
        self._scalers: dict[tuple[str, bool], VideoReformatter] = {}
        a, b, c, d = 1, 0, 0, 1  # the stored pixel (x, y) is shown at (ax + cy, bx + dy)
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        for _ in range(rotate // 90):
            a, b, c, d = -b, a, -d, c
        self.is_transposed = abs(b) + abs(c) > abs(a) + abs(d)
        self._steps = [-1 if sign < 0 else 1 for sign in ((b, c) if self.is_transposed else (d, a))]

    def convert(self, frame: av.VideoFrame, pixel_format: str, scale: float | None) -> NDArray[np.uint8]:
        """The upright frame, with square pixels and resized by `scale`, or with its stored pixels if that is None."""
        width = round(frame.width * self.pixel_aspect * scale) if scale else None
        height = round(frame.height * scale) if scale else None
        scaler = self._scalers.setdefault((pixel_format, scale is None), VideoReformatter())
        with translate_decoder_errors("video", av.FFmpegError):
            converted = scaler.reformat(frame, width, height, pixel_format, interpolation="AREA", threads=1)
            pixels = np.asarray(converted.to_ndarray(), np.uint8)
        return self.orient_pixels(pixels)

    def orient_pixels(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """An upright view of the stored `pixels`."""
        return (pixels.swapaxes(0, 1) if self.is_transposed else pixels)[:: self._steps[0], :: self._steps[1]]


@dataclass(frozen=True, kw_only=True)
class Frame:
    """One decoded frame. Its pixels are converted only on demand."""

    decoded: av.VideoFrame
    converter: Converter
    timestamp: float  # as the stream gives it
    position: Position | None  # to resume after this frame; None between the two fields of an interlaced frame
    is_damaged: bool = False  # data was lost or concealed since the latest keyframe
    received_at: float | None = None  # the Unix time of its arrival from a camera
    seconds: float = 0  # from the start of the stream. It always rises
    index: int = 0

    @property
    def size(self) -> tuple[int, int]:
        """The upright picture's width and height."""
        width, height = round(self.decoded.width * self.converter.pixel_aspect), self.decoded.height
        return (height, width) if self.converter.is_transposed else (width, height)

    @property
    def region(self) -> Region:
        """The part of the upright picture that `to_image` returns."""
        width, height = self.size
        left, top, right, bottom = self.converter.region or (0, 0, width, height)
        return min(left, width), min(top, height), min(right, width), min(bottom, height)

    @property
    def region_size(self) -> tuple[int, int]:
        left, top, right, bottom = self.region
        return right - left, bottom - top

    @property
    def byte_count(self) -> int:
        return sum(plane.buffer_size for plane in self.decoded.planes)

    def to_image(self, pixel_format: str = "rgb24", scale: float = 1) -> Image:
        left, top, right, bottom = (round(scale * edge) for edge in self.region)
        return self.converter.convert(self.decoded, pixel_format, scale)[top:bottom, left:right]

    def crop_square(self, left: int, top: int, side: int, output_side: int) -> tuple[Image, Region] | None:
        """A square of `to_image`, resized to `output_side`, and the part of it that lies inside `region`.

        The rest is black, and None is returned if that is all of it. Only the square is converted to RGB, which at
        1080p is several times faster than converting the frame. Several threads may call this at once.
        """
        window = np.clip((left, top, left + side, top + side), 0, self.region_size * 2)
        x0, y0, x1, y1 = np.rint((window - (left, top) * 2) * output_side / side).astype(int).tolist()
        if x0 >= x1 or y0 >= y1:
            return None
        planar, square = self._planar, np.zeros((3, output_side, output_side), np.uint8)
        fractions = (window + self.region[:2] * 2) / (self.size * 2)
        for plane, target in zip(planar.planes, square, strict=True):
            stored = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
            target[y0:y1, x0:x1] = _resize_window(self.converter.orient_pixels(stored), fractions, x1 - x0, y1 - y0)
        cropped = av.VideoFrame.from_ndarray(square, "yuv444p")
        cropped.colorspace = planar.colorspace
        cropped.color_range = ColorRange.JPEG if planar.format.name.startswith("yuvj") else planar.color_range
        image = np.zeros((output_side, output_side, 3), np.uint8)
        image[y0:y1, x0:x1] = cropped.to_ndarray(format="rgb24", threads=1)[y0:y1, x0:x1]
        return image, (x0, y0, x1, y1)

    @cached_property
    def _planar(self) -> av.VideoFrame:
        """`decoded` as 8-bit Y, U and V planes."""
        if self.decoded.format.name in _PLANAR_FORMATS:
            return self.decoded
        with translate_decoder_errors("video", av.FFmpegError):
            return VideoReformatter().reformat(self.decoded, format="yuv420p", dst_colorspace="ITU601", threads=1)


def _resize_window(plane: NDArray[np.uint8], fractions: NDArray[np.float64], width: int, height: int) -> NDArray[Any]:
    """The part of `plane` whose left, top, right and bottom are `fractions` of its size, as `height` by `width`."""
    size = np.array(plane.shape[::-1])
    near = np.minimum(np.rint(fractions[:2] * size), size - 1).astype(int)
    far = np.maximum(np.rint(fractions[2:] * size).astype(int), near + 1)
    pixels: NDArray[Any] = plane[near[1] : far[1], near[0] : far[0]]
    # Halving averages the pixels, and is far faster than a general area filter.
    while len(pixels) > 2 * height and pixels.shape[1] > 2 * width:
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)


class FrameSource:
    """Decodes one video stream of `container`. Raises WalkError if the stream cannot be selected or decoded."""

    def __init__(self, container: InputContainer, options: VideoOptions, region: Region | None = None) -> None:
        self.stream = select_stream(container, options.stream)
        self._options, self._region = options, region
        self._codec = codec = self.stream.codec_context
        codec.options, codec.thread_count, codec.thread_type = dict(DECODER_OPTIONS), _DECODER_THREADS, "AUTO"
        self._pixel_aspect = options.pixel_aspect or float(self.stream.sample_aspect_ratio or 1)
        check_aspect(self._pixel_aspect)
        is_bare = bool(container.format.flags & av.format.Flags.no_timestamps.value)
        # AVI stores no presentation times, and FFmpeg can only guess them where frames are reordered.
        is_guessed = container.format.name == "avi" and codec.has_b_frames
        self._uses_timestamps = not (is_bare or is_guessed or options.fps)
        self._uses_arrival_times = container.format.name == "mpjpeg"
        stated_fps = options.fps or float((codec.framerate if is_bare else self.stream.guessed_rate) or 0)
        self._time_base = self.stream.time_base  # a camera's container may close before its last packet is decoded
        self._fps = stated_fps or DEFAULT_FPS
        self.has_clock = self._uses_timestamps or bool(stated_fps)
        self.rejected_packet_count = 0  # that the decoder could not use
        self.decoded_frame_count = 0
        self._skipped_count = 0  # packets before the first frame's
        self._last_packet_index = self._last_decoded_index = 0

    @property
    def undecoded_seconds(self) -> float:
        """The duration of the packets that follow the last one which gave a frame."""
        return max(self._last_packet_index - self._last_decoded_index, 0) / self._fps

    def read_frames(self, packets: Iterable[ReceivedPacket], after: Position | None = None) -> Iterator[Frame]:
        """Yields the frames that follow `after`. `packets` starts with the stream's first packet."""
        after = after or Position()
        frames = _deinterlace(self._assign_times(self._decode(packets, after.keyframe), after))
        return (replace(frame, index=index) for index, frame in enumerate(frames))

    def _decode(self, packets: Iterable[ReceivedPacket], first_index: int) -> Iterator[Frame]:
        # Restart from the keyframe before the latest, because the frames after a keyframe may refer to earlier ones.
        restart_index = keyframe_index = first_index
        pending: dict[int, tuple[int, float | None, float | None]] = {}
        converter, is_damaged, timestamp = None, False, 0.0
        for index, (packet, received_at) in enumerate(packets):
            checkpoint()
            if index < first_index:
                continue
            if packet.is_keyframe:
                restart_index, keyframe_index = keyframe_index, index
            pending[index] = restart_index, self._get_timestamp(packet, received_at), received_at
            pending.pop(index - _MAX_PENDING_PACKETS, None)
            if packet.size and not packet.is_discard:  # an edit list discards packets on purpose
                self._last_packet_index = index
                self._skipped_count += converter is None
            packet.pts = index  # the decoder reorders frames, and copies each one's `pts` from its packet
            try:
                decoded_frames = self._codec.decode(packet)
            except av.FFmpegError:
                self.rejected_packet_count += 1
                is_damaged, timestamp = True, timestamp + 1 / self._fps
                continue
            is_damaged |= packet.is_corrupt
            for decoded in decoded_frames:
                if decoded.pts is None or decoded.pts not in pending:
                    continue
                if converter is None:
                    converter = Converter(decoded, self._pixel_aspect, self._options.rotate or 0, self._region)
                    self._skipped_count = max(self._skipped_count - (self._last_packet_index + 1 - decoded.pts), 0)
                    is_damaged |= self._skipped_count > 0
                keyframe, stated_timestamp, frame_received_at = pending[decoded.pts]
                timestamp = timestamp + 1 / self._fps if stated_timestamp is None else stated_timestamp
                is_concealed = decoded.is_corrupt or bool(decoded.decode_error_flags)
                self.decoded_frame_count += 1
                self._last_decoded_index = max(self._last_decoded_index, decoded.pts)
                yield Frame(
                    decoded=decoded,
                    converter=converter,
                    timestamp=timestamp,
                    position=Position(keyframe, decoded.pts),
                    is_damaged=is_damaged or is_concealed,
                    received_at=frame_received_at,
                )
                is_damaged = is_concealed or (is_damaged and not decoded.key_frame)

    def _get_timestamp(self, packet: av.Packet[Any], received_at: float | None) -> float | None:
        if self._uses_arrival_times and received_at:
            return received_at
        ticks = packet.dts if packet.pts is None and not self._codec.has_b_frames else packet.pts
        return float(ticks * self._time_base) if self._uses_timestamps and ticks is not None else None

    def _assign_times(self, frames: Iterator[Frame], after: Position) -> Iterator[Frame]:
        timeline, is_new = Timeline(*after[2:]), after.packet < 0
        window, timestamps = deque[Frame](), list[float]()
        while True:
            while needs_lookahead(timestamps) and (frame := next(frames, None)):
                window.append(frame)
                timestamps.append(frame.timestamp)
                if len(window) * frame.byte_count > _MAX_LOOKAHEAD_BYTES:
                    break
            if not window:
                return
            move_earliest_first(timestamps)
            frame = window.popleft()
            assert frame.position
            keyframe, packet = frame.position[:2]
            if is_new:
                timeline = timeline.advance(timestamps, self._skipped_count)
                yield replace(frame, seconds=timeline.seconds, position=Position(keyframe, packet, *timeline))
            is_new = is_new or packet == after.packet or packet > after.packet + _MAX_PENDING_PACKETS
            del timestamps[0]


def _deinterlace(frames: Iterable[Frame]) -> Iterator[Frame]:
    def get_interlaced_format(frame: Frame) -> tuple[int, int, str] | None:
        decoded = frame.decoded
        return (decoded.width, decoded.height, decoded.format.name) if decoded.interlaced_frame else None

    for interlaced_format, run in groupby(frames, get_interlaced_format):
        with translate_decoder_errors("video", av.FFmpegError):
            yield from (_filter_fields if interlaced_format else iter)(run)


def _filter_fields(frames: Iterator[Frame]) -> Iterator[Frame]:
    """Yields each frame's first field as a full frame, and its second too at a rate under `SUFFICIENT_FPS`."""
    first = next(frames)
    assert first.position
    has_both_fields = round(1 / first.position.interval) < SUFFICIENT_FPS
    graph, pending = Graph(), deque[Frame]()
    graph.threads = 1
    source = graph.add_buffer(first.decoded, time_base=Fraction(1))
    bwdif = graph.add("bwdif", mode="send_field" if has_both_fields else "send_frame")
    graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
    for frame in chain([first], frames, [None]):
        if frame:
            pending.append(frame)
        graph.vpush(frame.decoded if frame else None)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:  # the filter returns a frame's fields once it has the next frame
                field, original = graph.vpull(), pending.popleft()
                if not has_both_fields:
                    yield replace(original, decoded=field)
                    continue
                assert original.position
                delay = min(original.position.interval, pending[0].seconds - original.seconds if pending else 1) / 2
                yield replace(original, decoded=field, position=None)
                times = {"seconds": original.seconds + delay, "timestamp": original.timestamp + delay}
                yield replace(original, decoded=graph.vpull(), **times)  # type: ignore[arg-type]

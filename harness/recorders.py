"""Encodes synthetic footage as recorders and cameras do, faults included."""

import re
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from io import BytesIO

import av
import numpy as np

_CLOCK_RATE = 90_000


def encode_recording(
    *videos: Sequence[np.ndarray],
    container: str = "mp4",
    fps: float = 25,
    get_seconds: Callable[[int], float] | None = None,
    is_interlaced: bool = False,
    muxer_options: dict[str, str] | None = None,
) -> bytes:
    """An H.264 stream for each of `videos`, with no B-frames. `get_seconds` gives the timestamp of a frame's index."""
    options = {"preset": "ultrafast", "crf": "18", "g": "25", "threads": "1"}
    options |= {"x264-params": "tff=1"} if is_interlaced else {}
    with av.open(file := BytesIO(), "w", container, container_options=muxer_options) as output:
        streams = [output.add_stream("libx264", Fraction(fps), options) for _ in videos]
        for stream, frames in zip(streams, videos, strict=True):
            stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
            stream.time_base = Fraction(1, _CLOCK_RATE)
            stream.cctx.flags |= av.codec.context.Flags.interlaced_dct if is_interlaced else 0
        for stream, frames in zip(streams, videos, strict=True):
            pictures = [av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24") for frame in frames]
            for index, packet in enumerate([packet for frame in [*pictures, None] for packet in stream.encode(frame)]):
                if get_seconds:
                    packet.time_base, packet.duration = Fraction(1, _CLOCK_RATE), _CLOCK_RATE // 1000
                    packet.pts = packet.dts = round(get_seconds(index) * _CLOCK_RATE)
                output.mux(packet)
    return file.getvalue()


def flip_timestamp_bit(transport_stream: bytes, frame_index: int, bit: int) -> bytes:
    """Flips bit `bit`, from 30 to 32, of one frame's 33-bit presentation timestamp in an MPEG-TS file."""
    data = bytearray(transport_stream)
    header = list(re.finditer(rb"\x00\x00\x01\xe0", data))[frame_index]
    data[header.start() + 9] ^= 1 << (bit - 29)
    return bytes(data)


def wrap_in_hxvs(bitstream: bytes, width: int, height: int) -> bytes:
    """An IP camera's file at 25 fps: a header, a chunk for each NAL unit of the H.264 `bitstream`, and an index."""
    chunks, milliseconds = [b"HXVS" + struct.pack("<III", width, height, 0)], 0
    for unit in re.split(rb"\x00?\x00\x00\x01", bitstream)[1:]:
        if (unit_type := unit[0] & 0x1F) != 6:  # such cameras write no SEI
            chunks.append(b"HXVF" + struct.pack("<III", len(unit) + 4, milliseconds, 1 + (unit_type == 1)))
            chunks.append(b"\0\0\0\1" + unit)
            milliseconds += 40 * (unit_type in (1, 5))
    index = struct.pack("<II", len(chunks[0]), 0).ljust(200_000, b"\0")
    return b"".join([*chunks, b"HXFI", struct.pack("<III", len(index), milliseconds, 0), index])


def write_playlist(segment_urls: Sequence[str], *tags: str) -> bytes:
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", *tags, *(f"#EXTINF:1,\n{url}" for url in segment_urls), ""]
    return "\n".join(lines).encode()

"""Recordings and cameras. Every clip here is synthetic, and every server is the test's own."""

from contextlib import closing
from io import BytesIO

import av
import numpy as np
import pytest

from gaitdef.model.decode.video import VideoFile
from gaitdef.model.request import VideoOptions

FRAME_COUNT = 120


def encode_clip(container, codec="libx264", **metadata):
    """A clip with a keyframe every 15 frames, and B-frames that refer across keyframes (open GOP)."""
    with av.open(file := BytesIO(), "w", container) as output:
        output.metadata.update(metadata)
        stream = output.add_stream(codec, 25, {"g": "15", "bf": "2", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"})
        stream.cctx.width, stream.cctx.height = 64, 48
        texture = np.random.default_rng(0).integers(0, 255, (12, 80, 3), np.uint8).repeat(4, 0).repeat(4, 1)
        for index in range(FRAME_COUNT):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(texture[:, index : index + 64].copy(), "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def read_frames(file, after=None, fps=None):
    with closing(VideoFile(file.open("rb"), VideoOptions(fps=fps))) as video:
        return [(frame.seconds, frame.to_image().tobytes(), frame.position) for frame in video.read_frames(after)]


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *((container, "libx264") for container in ("mp4", "matroska", "mpegts", "h264", "avi")),
        ("avi", "mpeg4"),
        ("mpeg", "mpeg2video"),
    ],
)
def test_a_recording_resumes_at_exactly_the_next_frame(tmp_path, container, codec):
    (file := tmp_path / "recording").write_bytes(encode_clip(container, codec))
    all_frames = read_frames(file)
    assert [seconds for seconds, *_ in all_frames] == pytest.approx(np.arange(FRAME_COUNT) / 25, abs=1e-3)
    for stop in (0, 14, 44, 58, 59, 60, 61, 118, 119):
        resumed, expected = read_frames(file, all_frames[stop][2]), all_frames[stop + 1 :]
        assert [frame[1] for frame in resumed] == [frame[1] for frame in expected]
        assert [frame[0] for frame in resumed] == pytest.approx([frame[0] for frame in expected], abs=1e-9)


def test_timestamps_stay_monotonic_across_concatenation_and_damage(tmp_path):
    part = encode_clip("mpegts")
    (file := tmp_path / "recording").write_bytes(part + part[: 188 * 20] + bytes(188 * 5) + part[188 * 25 :])
    seconds = [frame[0] for frame in read_frames(file)]
    assert (np.diff(seconds) > 0).all() and seconds[-1] == pytest.approx(2 * FRAME_COUNT / 25, abs=0.1)
    assert read_frames(file, fps=10)[50][0] == pytest.approx(5)


@pytest.mark.parametrize(
    ("stated", "expected"), [("2027-01-01T00:00:00Z", 1_798_761_600), ("1970-01-02T00:00:00Z", None)]
)
def test_a_recordings_own_time_is_used_unless_its_clock_was_never_set(tmp_path, stated, expected):
    (file := tmp_path / "recording").write_bytes(encode_clip("mp4", creation_time=stated))
    with closing(VideoFile(file.open("rb"))) as recording:
        assert recording.recorded_at == expected

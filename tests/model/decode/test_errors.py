"""Errors match the upload's format, internal errors propagate, and an upload cannot make FFmpeg open a file or URL."""

import socket

import av
import numpy as np
import pytest

from gaitdef.model.errors import WalkError
from gaitdef.model.upload import read_passes
from harness import formats
from harness.formats import generate_masks, wrap_file

MASKS = generate_masks(frames=3)
SCENE = np.random.default_rng(0).integers(60, 200, (3, 64, 96), np.uint8)


@pytest.mark.parametrize(
    ("upload", "code", "advice"),
    [
        (lambda: formats.encode_frames(np.zeros((1, 3024, 4032), np.uint8), "JPEG"), "frame_too_large", "send a video"),
        (lambda: formats.encode_frames(SCENE[:1], "JPEG"), "not_masks", "photographs.* Send a video"),
        (lambda: formats.encode_video(SCENE[:1]), "not_masks", "photographs.* Send a video"),
        (
            lambda: [(f"{n}.mp4", formats.encode_video(SCENE)[0][1]) for n in range(2)],
            "not_masks",
            "one video at a time",
        ),
        (lambda: formats.encode_video(MASKS, aspect=50), "unsupported_format", "square pixels"),
        (lambda: formats.encode_json([{"segmentation": [[0, 0, 5, 5, 9, 0]]}]), "invalid_coco", "`height` and `width`"),
    ],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_error_message_matches_the_upload_format(upload, code, advice):
    with pytest.raises(WalkError, match=advice) as caught:
        read_passes(upload())
    assert caught.value.code == code


@pytest.mark.parametrize("fault", [TypeError, ValueError, KeyError])
@pytest.mark.parametrize("form", ["png parts", "zip of bmp", "tar.gz", "gif", "npz", "coco list", "ffv1 video"])
def test_an_internal_error_is_not_reported_as_a_damaged_file(form, fault, monkeypatch):
    def raise_error(*arguments, **options):
        raise fault("ours")

    monkeypatch.setattr("gaitdef.model.decode.limits.Budget.spend", raise_error)
    with pytest.raises(fault, match="ours"):
        read_passes(formats.LOSSLESS[form](MASKS))


def test_a_video_whose_header_gives_no_length_is_refused_before_it_is_decoded(monkeypatch):
    [(_, second)] = formats.encode_video(np.zeros((25, 16, 16), np.uint8), "h264")
    monkeypatch.delattr("gaitdef.model.decode.source.FrameSource.read_frames")
    with pytest.raises(WalkError, match="over 4,000 frames"):
        read_passes(wrap_file(second * 161))


@pytest.mark.parametrize("ending", [b"", b"#\0"])  # the second does not look like text
def test_a_playlist_cannot_open_a_file(ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "walk.mp4").write_bytes(formats.encode_video(MASKS)[0][1])
    (tmp_path / "list").write_bytes(playlist := b"ffconcat version 1.0\nfile walk.mp4\n" + ending)
    with av.open("list") as unguarded:
        assert len(list(unguarded.decode(video=0))) == 3
    with pytest.raises(WalkError) as caught:
        read_passes(wrap_file(playlist))
    assert caught.value.code == ("unreadable_file" if ending else "unsupported_format")


@pytest.mark.parametrize(
    "playlist",
    ["#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n", "ffconcat version 1.0\nfile {}\n"],
)
def test_a_playlist_cannot_open_a_url(playlist):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/walk.ts"
        with pytest.raises(WalkError) as caught:
            read_passes([("walk.m3u8", playlist.format(url).encode())])
        assert caught.value.code == "unsupported_format"
        with pytest.raises(BlockingIOError):
            server.accept()

"""Uploads that declare sizes over the limits are refused before allocation, and large valid ones are streamed."""

import gzip
import io
import struct
import tarfile
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest

from gaitdef.model.decode.frame import Frames
from gaitdef.model.decode.limits import MAX_FRAMES
from gaitdef.model.errors import WalkError
from gaitdef.model.silhouette.reading import convert_masks_to_walk, read_array_walk
from gaitdef.uploads import MAX_BYTES
from harness import formats
from harness.formats import encode_json, encode_zip, generate_masks, read_walk, wrap_file

MIB = 1 << 20
TINY_PNG = formats.encode_image(np.zeros((8, 8), np.uint8))


def make_npy_header(shape, descr="|u1", fortran=False):
    header = {"descr": descr, "fortran_order": fortran, "shape": shape}
    return wrap_file(formats.capture_bytes(np.lib.format.write_array_header_1_0, header))


def make_png_with_size(width, height):
    chunk = b"IHDR" + struct.pack(">II", width, height) + TINY_PNG[24:29]
    return wrap_file(TINY_PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + TINY_PNG[33:])


def make_gif(canvas, frames, frame=(1, 1)):
    dot = b"\x21\xf9\4\x08\4\0\0\0,\0\0\0\0" + struct.pack("<HH", *frame) + b"\0\2\2\x44\1\0"
    return wrap_file(b"GIF89a" + struct.pack("<HH", *canvas) + b"\x80\0\0\0\0\0\xff\xff\xff" + dot * frames + b";")


def make_tar_with_huge_header():
    entry = tarfile.TarInfo("header")
    entry.type, entry.size = tarfile.XHDTYPE, 40 * MIB
    return wrap_file(gzip.compress(entry.tobuf(tarfile.USTAR_FORMAT) + bytes(entry.size), 1))


def make_zip_with_false_size():
    data = bytearray(encode_zip([("1.png", TINY_PNG + bytes(40 * MIB))])[0][1])
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 5000)
    return wrap_file(bytes(data))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("code", "upload"),
    [
        ("upload_too_large", lambda: [("", bytes(MAX_BYTES // 2 + 1))] * 2),
        ("upload_too_large", lambda: wrap_file(b"[" + b"[]," * 2_000_000 + b"[]]")),
        ("walk_too_large", lambda: [(f"{n}.png", TINY_PNG) for n in range(MAX_FRAMES + 1)]),
        ("walk_too_large", lambda: encode_zip([(f"{n}.png", b"") for n in range(MAX_FRAMES + 1)])),
        ("walk_too_large", lambda: make_npy_header((10**9, 64, 44))),
        ("walk_too_large", lambda: make_npy_header((3000, 2160, 3840))),
        ("walk_too_large", lambda: encode_json([{"size": [9, 9], "counts": [81]}] * (MAX_FRAMES + 1))),
        ("frame_too_large", lambda: make_npy_header((2, 50_000, 50_000))),
        ("frame_too_large", lambda: make_png_with_size(10_000, 10_000)),
        ("frame_too_large", lambda: make_png_with_size(100_000, 100_000)),
        ("frame_too_large", lambda: encode_json([{"size": [10**6, 10**6], "counts": [10**12]}])),
        ("walk_too_large", lambda: make_gif((3840, 2160), 1000)),
        ("frame_too_large", lambda: make_gif((9, 9), 1, frame=(9000, 9000))),
        (
            "unreadable_file",
            lambda: formats.encode_video(np.zeros((1, 4000, 4000), np.uint8), "avi", "png", pixels="gray"),
        ),
        ("array_too_large", lambda: make_npy_header((1000, 1080, 1920), fortran=True)),
        ("archive_too_large", lambda: encode_zip([("1.png", TINY_PNG + bytes(65 * MIB))])),
        ("archive_too_large", lambda: encode_zip([(f"{n}", b"") for n in range(20_001)], zipfile.ZIP_STORED)),
        ("archive_too_large", make_tar_with_huge_header),
        ("unreadable_file", make_zip_with_false_size),
        ("unreadable_file", lambda: encode_zip([("a.npy", b"\x93NUMPY\2\0\xff\xff\xff\x7f" + bytes(40 * MIB))])),
        ("unreadable_file", lambda: wrap_file(b"[" * 100_000)),
    ],
)
def test_an_oversized_header_is_refused_before_memory_is_allocated(code, upload, peak_memory):
    parts = upload()
    tracemalloc.start()
    with pytest.raises(WalkError) as caught:
        read_walk(parts)
    assert caught.value.code == code
    assert peak_memory() < 10 * MIB


def test_a_large_array_is_read_as_a_stream(peak_memory):
    masks = generate_masks(frames=40).repeat(4, 1).repeat(4, 2)
    np.savez_compressed(buffer := io.BytesIO(), masks)
    tracemalloc.start()
    assert read_walk(wrap_file(buffer.getvalue())).frames_used == 40
    assert peak_memory() < masks.nbytes / 2


def test_the_pixel_total_is_extrapolated_from_the_first_frames(monkeypatch):
    decoded = []
    blank = Frames(np.zeros((1, 8, 8), np.uint8))
    monkeypatch.setattr("gaitdef.model.decode.images._grey_png", lambda data: decoded.append(1) or blank)
    with pytest.raises(WalkError, match="pixels in all"):
        read_walk([(f"{n}.png", make_png_with_size(3840, 2160)[0][1]) for n in range(2000)])
    assert len(decoded) < 20


def test_a_slow_rate_cannot_stretch_a_walk_without_bound():
    masks = np.tile(convert_masks_to_walk(generate_masks(frames=40)).masks, (30, 1, 1))
    with pytest.raises(WalkError, match="lasts over"):
        read_array_walk(masks, fps=5)


@pytest.fixture
def peak_memory():
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

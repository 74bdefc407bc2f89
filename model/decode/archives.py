"""Reads ZIP and tar members, and NumPy arrays, as streams. Nothing is written to disk."""

import gzip
import math
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from io import BufferedReader, BytesIO
from tokenize import TokenError
from typing import IO, Any, NamedTuple, cast

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from gaitdef.model.decode.frame import (
    Frames,
    Timing,
    UnrelatedFileError,
    create_damaged_error,
    translate_decoder_errors,
)
from gaitdef.model.decode.limits import MAX_FRAMES, MAX_MEMBER_BYTES, MIB, Budget, check_entries, check_member
from gaitdef.model.decode.names import is_image_name
from gaitdef.model.errors import WalkError
from gaitdef.model.mask_format import ALIGNED_SHAPES, MIN_BODY_HEIGHT
from gaitdef.uploads import is_ignored_path

_HEADER_BYTES = 64 * 1024
STREAM_ERRORS = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)
# A damaged header also gives impossible offsets, undecodable names and unknown versions.
# tarfile follows a chain of extended headers by recursion, and indexes a sparse file's header without checking it.
_HEADER_ERRORS = (*STREAM_ERRORS, ValueError, OverflowError, NotImplementedError, RecursionError, IndexError)

PICKLE_REFUSAL = "Pickles are never read, because they can run code. Save one numeric array with numpy.save."
_SHAPE_ADVICE = "Send (frames, height, width), with or without a channel axis."
_MAX_HEADER_BYTES = 10_000
# NumPy parses a header as a Python literal, and lets the parser's errors through.
_NPY_HEADER_ERRORS = (*STREAM_ERRORS, ValueError, TypeError, IndexError, SyntaxError, TokenError, RecursionError)
TIMING_NAMES = ("fps", "rate", "frame_rate", "framerate", "timestamps")


# The files inside a ZIP or tar, as streams. Nothing is written to disk.


class Member(NamedTuple):
    name: str
    size: int
    stream: IO[bytes]  # valid only until the next member is requested

    def head(self) -> bytes:
        """The first 512 bytes, which are enough to identify the format."""
        if isinstance(self.stream, BytesIO):
            return self.stream.getvalue()[:512]
        with translate_decoder_errors("archive", *STREAM_ERRORS):
            # Peek instead of reading, because seeking backwards in gzip restarts the decompression.
            return cast(BufferedReader, self.stream).peek(512)[:512]

    def read(self) -> bytes:
        if isinstance(self.stream, BytesIO):
            return self.stream.getvalue()
        check_member(self.size)
        # Copy in chunks. A single full read makes zipfile inflate past the stated size before it truncates.
        with translate_decoder_errors("archive", *STREAM_ERRORS):
            shutil.copyfileobj(self.stream, buffer := BytesIO())
        return buffer.getvalue()


def read_zip_members(data: bytes, budget: Budget) -> Iterator[Member]:
    # Count the entries by their signature first, because zipfile allocates an object for each one as it opens.
    check_entries(data.count(b"PK\x01\x02"))
    with translate_decoder_errors("ZIP archive", *_HEADER_ERRORS):
        archive = zipfile.ZipFile(BytesIO(data))
    with archive:
        files = (entry for entry in archive.infolist() if not entry.filename.endswith("/"))
        entries = [entry for entry in files if not is_ignored_path(entry.filename)]
        budget.expect(sum(is_image_name(entry.filename) for entry in entries))
        for entry in entries:
            budget.expand(entry.file_size)
            if entry.flag_bits & 1:
                raise WalkError("unsupported_format", "The ZIP archive is encrypted. Pack it without a password.")
            # zipfile puts no bound on what one read of bzip2 or LZMA expands to.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise WalkError("unsupported_format", "The ZIP archive is not deflated. Pack it with plain `zip`.")
        for entry in entries:
            with translate_decoder_errors("ZIP archive", *_HEADER_ERRORS):
                stream = archive.open(entry)
            with stream:
                yield Member(entry.filename, entry.file_size, stream)


def read_tar_members(data: bytes, budget: Budget) -> Iterator[Member]:
    source = gzip.GzipFile(fileobj=BytesIO(data)) if data.startswith(b"\x1f\x8b") else BytesIO(data)
    reader = _LimitedReader(source)
    with translate_decoder_errors("tar archive", *_HEADER_ERRORS):
        if source.read(262)[257:] != b"ustar":
            raise WalkError("unsupported_format", "The gzip file is not a tar archive. Unpack it, or send tar.gz.")
        source.seek(0)
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], reader))
    while entry := _read_next_entry(archive):
        budget.expand(max(entry.size, 0))
        if entry.size < 0 or entry.issparse() or sum(map(len, archive.pax_headers.values())) > 1024:
            raise create_damaged_error("tar archive")
        entry.pax_headers = {}  # free the headers, since tarfile keeps every entry in memory
        if entry.isfile() and not is_ignored_path(entry.name):
            reader.remaining_bytes = entry.size + _HEADER_BYTES
            yield Member(entry.name, entry.size, cast(IO[bytes], archive.extractfile(entry)))
        reader.remaining_bytes = _HEADER_BYTES
    # Check for the closing block of zeros, because tarfile treats a truncated or damaged header as the end of the
    # archive. Then read on, so that gzip verifies its checksum.
    if reader.last != bytes(tarfile.BLOCKSIZE):
        raise create_damaged_error("tar archive")
    with translate_decoder_errors("tar archive", *STREAM_ERRORS):
        source.read(_HEADER_BYTES)


def _read_next_entry(archive: tarfile.TarFile) -> tarfile.TarInfo | None:
    with translate_decoder_errors("tar archive", *_HEADER_ERRORS):
        return archive.next()


class _LimitedReader:
    """A stream that refuses to read past `remaining_bytes`. Without it, tarfile would load a header of any length."""

    def __init__(self, source: gzip.GzipFile | BytesIO) -> None:
        self.source, self.seek, self.tell, self.seekable = source, source.seek, source.tell, source.seekable
        self.remaining_bytes, self.last = _HEADER_BYTES, b""

    def read(self, size: int) -> bytes:
        self.remaining_bytes -= size
        if size < 0 or self.remaining_bytes < 0:
            raise WalkError("archive_too_large", "The tar archive has an oversized header. Pack it again.")
        self.last = self.source.read(size)
        return self.last


def read_array(stream: IO[bytes], budget: Budget) -> Iterator[Frames]:
    shape, fortran_order, dtype = _read_header(stream)
    shape, axes = _infer_layout(shape, dtype)
    frame_count, height, width = (shape[axis] for axis in axes[:3])
    budget.spend(height, width, frame_count)
    frame_bytes = math.prod(shape) // frame_count * dtype.itemsize
    interleaved = axes[0] != 0 or (fortran_order and frame_count > 1)
    if frame_bytes * (frame_count if interleaved else 1) > MAX_MEMBER_BYTES:
        raise WalkError(
            "array_too_large",
            "The array cannot be read in pieces of a safe size. Save it as uint8, in C order with frames first.",
        )
    block_size = frame_count if interleaved else max(1, 4 * MIB // frame_bytes)
    for start in range(0, frame_count, block_size):
        block_shape = shape if interleaved else (min(block_size, frame_count - start), *shape[1:])
        block = _read_values(stream, math.prod(block_shape), dtype)
        yield Frames(block.reshape(block_shape, order="F" if fortran_order else "C").transpose(axes))


def read_timing(stream: IO[bytes], name: str) -> Timing:
    """Read a frame rate or timestamps from an .npz member whose name is one of `TIMING_NAMES`."""
    shape, _, dtype = _read_header(stream)
    count, is_rate = math.prod(shape), name != "timestamps"
    if dtype.kind not in "uif" or not 0 < count <= (1 if is_rate else MAX_FRAMES):
        expected = "one number, such as 25" if is_rate else "a time in seconds for each frame"
        raise WalkError("invalid_rate", f"The array `{name}` is not {expected}. Correct it, or leave it out.")
    values = _read_values(stream, count, dtype).astype(np.float64).tolist()
    return Timing(fps=values[0]) if is_rate else Timing(timestamps=values)


def split_array_frames(array: NDArray[Any]) -> Frames:
    """The frames of an array in memory, with its axes interpreted as they are for a .npy file."""
    shape, axes = _infer_layout(array.shape, array.dtype)
    return Frames(array.reshape(shape).transpose(axes))


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    with translate_decoder_errors(".npy array", *_NPY_HEADER_ERRORS):
        if npy.read_magic(stream) == (1, 0):
            shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
        else:
            # Check a version 2 header's stated length here, because NumPy reads the whole header before checking it.
            start = stream.tell()
            if int.from_bytes(stream.read(4), "little") > _MAX_HEADER_BYTES:
                raise create_damaged_error(".npy array")
            stream.seek(start)
            shape, fortran_order, dtype = npy.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise WalkError("pickle_refused", PICKLE_REFUSAL)
    return shape, fortran_order, dtype


def _read_values(stream: IO[bytes], count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    with translate_decoder_errors(".npy array", *STREAM_ERRORS):
        data = stream.read(count * dtype.itemsize)
    if len(data) < count * dtype.itemsize:
        raise create_damaged_error(".npy array")
    return np.frombuffer(data, dtype)


def _infer_layout(raw_shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape without axes of length one, and the order of its axes that gives (frames, height, width, channels)."""
    if dtype.kind not in "buif":
        raise UnrelatedFileError("invalid_array", "The array does not hold numbers. Send bool, integers or floats.")
    if min(raw_shape, default=1) <= 0:
        raise UnrelatedFileError("empty_upload", "The array has no frames. Send the masks of one walk.")
    shape = tuple(size for size in raw_shape if size != 1)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4):
        shape = (1, *shape)
    axes = tuple(range(len(shape)))
    if len(shape) == 3 and shape[:2] in ALIGNED_SHAPES and shape[1:] not in ALIGNED_SHAPES:
        axes = (2, 0, 1)  # frames last, as MATLAB keeps them
    elif len(shape) == 4 and shape[3] > 4:
        if shape[1] > 4:
            raise WalkError("several_walks", f"An array of shape {raw_shape} holds several walks. {_SHAPE_ADVICE}")
        axes = (0, 2, 3, 1)
    if len(shape) not in (3, 4) or min(shape[axes[1]], shape[axes[2]]) < MIN_BODY_HEIGHT:
        raise UnrelatedFileError("invalid_array", f"An array of shape {raw_shape} is not a walk. {_SHAPE_ADVICE}")
    return shape, axes

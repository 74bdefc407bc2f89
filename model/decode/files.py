"""Detects each file's format from its content, and dispatches it to a decoder."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from io import BytesIO
from pathlib import PurePosixPath

from gaitdef.model.decode.archives import (
    PICKLE_REFUSAL,
    TIMING_NAMES,
    Member,
    read_array,
    read_tar_members,
    read_timing,
    read_zip_members,
)
from gaitdef.model.decode.coco import read_coco
from gaitdef.model.decode.frame import Decoded, Frames, UnrelatedFileError
from gaitdef.model.decode.images import read_image
from gaitdef.model.decode.limits import MAX_MEMBER_BYTES, MIB, Budget, check_bytes, check_entries
from gaitdef.model.decode.names import MAX_NAME_LENGTH, is_image_name
from gaitdef.model.errors import WalkError
from gaitdef.uploads import MAX_BYTES, is_ignored_path

Parts = Sequence[tuple[str, bytes]]

_PREFETCH_COUNT = 3
_MIN_PREFETCH_BYTES = 2048  # a smaller image decodes in less time than it takes to pass it to another thread
# In one photograph, with its thumbnails, depth maps and gain maps. More are a Motion JPEG video.
_MAX_EMBEDDED_JPEGS = 8
# The formats that we read without FFmpeg. Any other file is given to FFmpeg to recognise.
_SIGNATURES = re.compile(
    rb"(?P<npy>\x93NUMPY)|(?P<zip>PK\x03\x04|PK\x05\x06)|(?P<tar>\x1f\x8b|.{257}ustar)"
    rb"|(?P<image>\x89PNG|\xff\xd8\xff|BM|GIF8|II[*+]\0|MM\0[*+]|RIFF....WEBP|P[1-6]\s)"
    rb"|(?P<json>(?!....mdat)(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,200}[\[{])|(?P<pickle>\x80[\x02-\x05])",
    re.DOTALL,
)


def _iter_members(parts: Parts, budget: Budget) -> Iterator[Member]:
    """Every file of an upload, with archives opened."""
    check_bytes(sum(len(data) for _, data in parts))
    check_entries(len(parts))
    if len(parts) > 1:
        parts = [part for part in parts if not is_ignored_path(part[0])]
        budget.expect(sum(is_image_name(name) for name, _ in parts))
    for name, data in parts:
        opener = {"zip": read_zip_members, "tar": read_tar_members}.get(_detect_format(data))
        if opener is None:
            yield Member(name, len(data), BytesIO(data))
            continue
        for member in opener(data, budget):
            member_name = member.name[-MAX_NAME_LENGTH:]
            yield member._replace(name=f"{name}/{member_name}" if len(parts) > 1 else member_name)


def decode_files(parts: Parts, label: int | None = None) -> Iterator[tuple[str, Decoded]]:
    """Each file's name and frames. A second thread decodes the next few images while the caller aligns this one."""
    budget = Budget()
    pending: deque[tuple[str, Decoded]] = deque()
    with ThreadPoolExecutor(1, "decode") as pool:
        for member in _iter_members(parts, budget):
            kind = _detect_format(member.head())
            if kind == "image" and _MIN_PREFETCH_BYTES <= member.size <= MIB:
                frames = _decode_image(member.read(), budget)
                pending.append((member.name, _chain_prefetched(pool.submit(next, frames, None), frames)))
                max_pending = _PREFETCH_COUNT
            else:  # streamed, so it must be consumed before the next member is read
                pending.append((member.name, _decode_member(member, kind, budget, label)))
                max_pending = 0
            while len(pending) > max_pending:
                yield pending.popleft()
        yield from pending


def _chain_prefetched(first: Future[Frames | None], rest: Iterator[Frames]) -> Iterator[Frames]:
    if frames := first.result():
        yield frames
    yield from rest


def _decode_member(member: Member, kind: str, budget: Budget, label: int | None) -> Decoded:
    if kind == "npy" and (name := PurePosixPath(member.name).stem.lower()) in TIMING_NAMES:
        yield read_timing(member.stream, name)
    elif kind == "npy":
        yield from read_array(member.stream, budget)
    elif kind == "image":
        yield from _decode_image(member.read(), budget)
    elif kind == "json":
        yield from read_coco(member.read(), budget, label)
    elif not kind and (data := _read_video_bytes(member, budget)):
        yield from _decode_video(data, budget)
    else:
        raise _build_format_error(member, kind)


def _decode_image(data: bytes, budget: Budget) -> Iterator[Frames]:
    return _decode_video(data, budget) if _is_motion_jpeg(data) else read_image(data, budget)


def _decode_video(data: bytes, budget: Budget) -> Iterator[Frames]:
    from gaitdef.model.decode.video import read_mask_video  # FFmpeg is slow to load

    return read_mask_video(data, budget)


def _read_video_bytes(member: Member, budget: Budget) -> bytes | None:
    """The file's content, if FFmpeg recognises it."""
    from gaitdef.model.decode.source import is_recognised

    is_archived = not isinstance(member.stream, BytesIO)
    if (is_archived and member.size > MAX_MEMBER_BYTES) or budget.probed_bytes + member.size > MAX_BYTES:
        raise UnrelatedFileError(
            "archive_too_large",
            f"The archive holds a video or an unknown file of over {MAX_MEMBER_BYTES // MIB} MiB, or over "
            f"{MAX_BYTES // MIB} MiB of them in all. Send the walk on its own.",
        )
    budget.probed_bytes += member.size
    data = member.read()
    return data if is_recognised(data) else None


def get_single_video(parts: Parts) -> bytes | None:
    """The content of an upload that is one file for FFmpeg to read."""
    files = [data for name, data in parts if len(parts) == 1 or not is_ignored_path(name)]
    if len(files) != 1 or (_detect_format(files[0]) and not _is_motion_jpeg(files[0])):
        return None
    from gaitdef.model.decode.source import is_recognised  # FFmpeg is slow to load

    check_bytes(len(files[0]))
    return files[0] if is_recognised(files[0]) else None


def _is_motion_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff") and data.count(b"\xff\xd8\xff") > _MAX_EMBEDDED_JPEGS


def _detect_format(data: bytes) -> str:
    match = _SIGNATURES.match(data)
    return (match and match.lastgroup) or ""


def _build_format_error(member: Member, kind: str) -> WalkError:
    if kind == "pickle":
        return UnrelatedFileError("pickle_refused", PICKLE_REFUSAL)
    if kind:
        return UnrelatedFileError("unsupported_format", "The archive holds another archive. Send the inner one.")
    if is_image_name(member.name):
        return WalkError("unreadable_file", "The image is empty or damaged. Save or send it again.")
    if not member.size:
        return UnrelatedFileError("empty_upload", "The file is empty. Send a video or the masks of one walk.")
    return UnrelatedFileError(
        "unsupported_format",
        "The file is of no known kind. Send a video, mask images (alone, or in a ZIP or tar), a GIF, a TIFF, "
        ".npy, .npz or COCO JSON.",
    )

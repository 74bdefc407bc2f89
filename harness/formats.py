"""Encoders that save a walk in each input format that users send. Shared by the tests and the fuzz benchmark."""

import hashlib
import io
import json
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import av
import cv2
import numpy as np
from PIL import ExifTags, Image

from gaitdef.model import synthetic
from gaitdef.model.silhouette.reading import check_sequence
from gaitdef.model.silhouette.sequence import read_sequence
from gaitdef.model.silhouette.walk import Walk


@cache
def generate_masks(person=1, frames=48, view=90.0):
    masks = synthetic.render_walk(person, frames=frames, view=view)
    masks.flags.writeable = False
    return masks


def capture_bytes(write, *args, **options):
    write(buffer := io.BytesIO(), *args, **options)
    return buffer.getvalue()


def encode_image(pixels, kind="PNG", **options):
    pil_image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    return capture_bytes(pil_image.save, kind, **options)


def encode_frames(masks, kind="PNG", name="{:03}", **options):
    return [
        (f"{name.format(n)}.{kind.lower()}", encode_image(mask, kind, **options)) for n, mask in enumerate(masks, 1)
    ]


def wrap_file(data):
    return [("", data)]


def encode_npy(array):
    return wrap_file(capture_bytes(np.save, array))


def encode_pages(masks, kind, **options):
    first, *rest = map(Image.fromarray, masks)
    return wrap_file(encode_image(first, kind, save_all=True, append_images=rest, **options))


def encode_zip(parts, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in parts:
            archive.writestr(name, data)
    return wrap_file(buffer.getvalue())


def encode_tar(parts, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, data in parts:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return wrap_file(buffer.getvalue())


class UnseekableOutput:
    """An unseekable output, so that the muxer cannot go back to fill in its header."""

    def __init__(self, buffer):
        self.write = buffer.write


def encode_video(
    masks, container="mp4", codec="libx264", fps=25, pixels="yuv420p", rotation=0, title=b"walk", **faults
):
    """`faults` are `mirrored`, `piped`, a pixel's `aspect`, and `milliseconds`, which gives the time of each frame."""
    buffer = io.BytesIO()
    with av.open(UnseekableOutput(buffer) if faults.get("piped") else buffer, "w", container) as file:
        fast_options = {"libx264": {"preset": "veryfast"}, "libvpx-vp9": {"cpu-used": "8"}}
        stream = file.add_stream(codec, rate=Fraction(fps), options=fast_options.get(codec))
        stream.cctx.pix_fmt, stream.cctx.thread_count = pixels, 1
        stream.cctx.sample_aspect_ratio = Fraction(faults.get("aspect", 1))
        file.metadata["title"] = stream.metadata["title"] = title.decode(errors="surrogateescape")
        stream.cctx.height, stream.cctx.width = masks[0].shape
        if rotation or faults.get("mirrored"):
            stream.set_display_rotation(rotation, hflip=faults.get("mirrored", False))
        video_frames = [av.VideoFrame.from_ndarray(np.ascontiguousarray(mask), "gray") for mask in masks]
        for index, packet in enumerate([packet for frame in [*video_frames, None] for packet in stream.encode(frame)]):
            if get_timestamp := faults.get("milliseconds"):
                packet.time_base, packet.pts, packet.dts, packet.duration = (
                    Fraction(1, 1000),
                    get_timestamp(index),
                    index,
                    40,
                )
            file.mux(packet)
    return wrap_file(buffer.getvalue())


def encode_timed_video(masks, milliseconds):
    return encode_video(masks, "matroska", "ffv1", pixels="gray", milliseconds=milliseconds)


def encode_run_lengths(masks):
    from pycocotools import mask as coco  # only the dev extra has it, and the benchmarks run without

    codes = [coco.encode(np.asfortranarray(mask > 0, np.uint8)) for mask in masks]
    return [{"size": code["size"], "counts": code["counts"].decode()} for code in codes]


def encode_plain_run_lengths(mask):
    flat = mask.T.ravel() > 0
    edges = np.flatnonzero(np.diff(flat, prepend=False, append=~flat[-1]))
    return {"size": mask.shape, "counts": np.diff(edges, prepend=0).tolist()}


def encode_json(document, encoding="utf-8", **options):
    return wrap_file(json.dumps(document, **options).encode(encoding))


def encode_coco_annotations(masks):
    entries = [{"image_id": n, "segmentation": code} for n, code in enumerate(encode_run_lengths(masks))]
    images = [{"id": n, "file_name": f"frame{n}.jpg"} for n in range(len(masks))]
    return encode_json({"images": images, "annotations": entries[::-1]})


def encode_coco_polygons(masks):
    images = [{"id": n, "height": mask.shape[0], "width": mask.shape[1]} for n, mask in enumerate(masks)]
    outlines = (cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0] for mask in masks)
    entries = [
        {"image_id": n, "segmentation": [part.ravel().tolist() for part in contours]}
        for n, contours in enumerate(outlines)
    ]
    return encode_json({"images": images, "annotations": entries})


def encode_named_frames(masks, name):
    """PNG parts named by `name(n)`, sorted by name as a directory listing would be."""
    return sorted((name(n), encode_image(mask)) for n, mask in enumerate(masks))


def hash_number(number):
    return hashlib.sha256(bytes([number])).hexdigest()[:32]


def label_body_parts(masks, labels):
    """Label masks as a human-parsing model would, with a horizontal band for each body part from the head down."""
    rows = np.flatnonzero(masks.any((0, 2)))
    bands = np.searchsorted([0.14, 0.52, 0.74, 0.92], (np.arange(masks.shape[1]) - rows[0]) / np.ptp(rows))
    return np.uint8(labels)[bands][:, None] * (masks > 0)


# The PASCAL VOC palette: a label's bits go to red, green and blue in turn, filling each from its highest bit.
PASCAL = np.uint8([[sum((n >> (3 * k + c) & 1) * (128 >> k) for k in range(3)) for c in range(3)] for n in range(256)])


def apply_pascal_palette(labels):
    pil_image = Image.fromarray(labels)
    pil_image.putpalette(PASCAL.tobytes())
    return pil_image


def with_void_rim(masks, width=3):
    return np.array([np.where(mask, 15, cv2.dilate(mask, np.ones((width, width)))) for mask in masks], np.uint8)


def with_ignore_region(masks):
    """MOTS labels: 2001 for the pedestrian, and 10000 for an ignore region that is larger and touches them."""
    return np.where(masks, 2001, 10000 * (np.arange(masks.shape[2]) < masks.shape[2] // 3)).astype(np.uint16)


def crop_like_detector(masks):
    """Crop each mask as a detector's box would, with random margins of 0 to 3 pixels."""
    margins = np.random.default_rng(0).integers(0, 4, (len(masks), 2, 2))
    return [np.pad(mask, margin) for mask, margin in zip(crop_masks(masks), margins, strict=True)]


def encode_with_exif_rotation(masks, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_frames(np.rot90(masks, 1, (1, 2)), kind, exif=exif, lossless=True, method=0)


def with_pixel_ratio(masks, width, height):
    """PNG frames with a pixel aspect ratio, as FFmpeg writes them for a video with non-square pixels."""
    chunk = b"pHYs" + struct.pack(">IIB", width, height, 0)
    framed_chunk = struct.pack(">I13sI", 9, chunk, zlib.crc32(chunk))
    return [(name, data[:33] + framed_chunk + data[33:]) for name, data in encode_frames(masks)]  # after the header


def squeeze_width(masks):
    """Scale masks to three quarters of their width, padding first so that the result is even, as H.264 requires."""
    padded = np.pad(masks, ((0, 0), (0, 0), (0, -masks.shape[2] % 8)))
    return np.array([cv2.resize(mask, None, fx=0.75, fy=1, interpolation=cv2.INTER_AREA) for mask in padded])


def colourise(masks, background, body):
    return np.array([background, body], np.uint8)[masks // 255]


def with_palette(mask, **info):
    pil_image = Image.fromarray(mask // 255)
    pil_image.putpalette([0, 0, 0, 0, 0, 0] if info else [0, 0, 0, 128, 0, 0])
    pil_image.info.update(info)
    return pil_image


def blur_masks(masks):
    """Blurred probabilities that still cross one half where the masks do."""
    blurred = np.array([cv2.GaussianBlur(mask, (0, 0), 2) for mask in masks], np.float32) / 255
    return np.where(masks > 0, np.maximum(blurred, 0.55), np.minimum(blurred, 0.45))


def crop_masks(masks, margin=0):
    boxes = map(cv2.boundingRect, masks)
    return [np.pad(mask[y : y + h, x : x + w], margin) for mask, (x, y, w, h) in zip(masks, boxes, strict=True)]


def add_ignored_files(parts):
    forks = [(f"__MACOSX/._{name}", b"\0\5\x16\7") for name, _ in parts]
    extras = [(".DS_Store", b"\0\0\0\1Bud1"), ("Thumbs.db", b"\xd0\xcf"), ("notes.txt", b"camera 2")]
    return [*extras, *forks, ("meta.json", b'{"camera": 2}'), ("log.txt", b"[12:00] started"), *parts]


def corrupt_bytes(data, rng):
    """Truncate the data, or overwrite a few bytes, mostly near the ends, where the headers are."""
    if rng.random() < 0.2:
        return data[: rng.integers(len(data))]
    changed = bytearray(data)
    for _ in range(rng.integers(1, 6)):
        offset = int(rng.beta(0.25, 0.4) * (len(data) - 1))
        patch = [b"\0", b"\xff", b"\xff\xff\xff\x7f", b"9", rng.bytes(1), rng.bytes(2)][rng.integers(6)]
        changed[offset : offset + len(patch)] = patch
    return bytes(changed)


Form = Callable[[np.ndarray], list[tuple[str, bytes]]]

LOSSLESS: dict[str, Form] = {
    "png parts": encode_frames,
    "unnamed parts": lambda m: [("", data) for _, data in encode_frames(m)],
    "parts all called blob": lambda m: [("blob", data) for _, data in encode_frames(m)],
    "parts in any order": lambda m: encode_frames(m)[::-1],
    "unpadded numbers": lambda m: encode_zip(sorted(encode_frames(m, name="cam2_frame{}"))),
    "numbered in tens": lambda m: encode_frames(m, name="{}0"),
    "named by decimal time": lambda m: [(f"{1.7e9 + n / 25:.3f}.png", encode_image(x)) for n, x in enumerate(m)][::-1],
    "upper-case endings": lambda m: encode_zip([(name.upper(), data) for name, data in encode_frames(m)]),
    "nested non-ascii folders": lambda m: encode_zip(encode_frames(m, name="步态/Zoë 1/{}")),
    "windows paths": lambda m: encode_zip(encode_frames(m, name="walk\\{}")),
    "a folder per frame": lambda m: encode_zip(encode_frames(m, name="{}/mask")),
    "litter in zip": lambda m: encode_zip(add_ignored_files(encode_frames(m))),
    "litter in parts": lambda m: add_ignored_files(encode_frames(m)),
    "stored zip": lambda m: encode_zip(encode_frames(m), zipfile.ZIP_STORED),
    "zip of bmp": lambda m: encode_zip(encode_frames(m, "BMP")),
    "zip of tiff": lambda m: encode_zip(encode_frames(m, "TIFF", compression="tiff_lzw")),
    "zip of npy frames": lambda m: encode_zip([(f"{n}.npy", capture_bytes(np.save, mask)) for n, mask in enumerate(m)]),
    "tar": lambda m: encode_tar(encode_frames(m, name="./walk/{}")[::-1]),
    "tar.gz": lambda m: encode_tar(add_ignored_files(encode_frames(m, "BMP")), "w:gz"),
    "tar.gz of npy": lambda m: encode_tar([("walk.npy", capture_bytes(np.save, m))], "w:gz"),
    "gif": lambda m: encode_pages(m, "GIF", duration=40),
    "gif without durations": lambda m: encode_pages(m, "GIF"),
    "animated png": lambda m: encode_pages(m, "PNG", duration=40),
    "multi-page tiff": lambda m: encode_pages(m > 0, "TIFF", compression="group4"),
    "ffv1 video": lambda m: encode_video(m, "matroska", "ffv1", pixels="gray"),
    "video titled in Latin-1": lambda m: encode_video(
        m, "avi", "ffv1", pixels="gray", title="Entrée".encode("latin-1")
    ),
    "rotated video": lambda m: encode_video(np.rot90(m, -1, (1, 2)), "mov", "png", pixels="gray", rotation=90),
    "0/1 png": lambda m: encode_frames(m // 255),
    "1-bit png": lambda m: encode_frames(m > 0),
    "16-bit png": lambda m: encode_frames(m.astype(np.uint16) * 257),
    "16-bit 0/1 png": lambda m: encode_frames(m.astype(np.uint16) // 255),
    "class 15": lambda m: encode_frames(m // 255 * 15),
    "body-part labels": lambda m: encode_frames(m // 255 * (1 + np.arange(m.shape[1], dtype=np.uint8)[:, None] // 20)),
    "mog2 shadows": lambda m: encode_frames(np.maximum(m, np.roll(m, 25, 2) // 2)),
    "palette": lambda m: encode_frames(map(with_palette, m)),
    "palette transparency": lambda m: encode_frames(with_palette(mask, transparency=0) for mask in m),
    "rgb": lambda m: encode_frames(colourise(m, (0, 0, 0), (255, 255, 255))),
    "blue on black": lambda m: encode_frames(colourise(m, (0, 0, 0), (0, 0, 255))),
    "matplotlib colours": lambda m: encode_frames(colourise(m, (68, 1, 84, 255), (253, 231, 36, 255))),
    "alpha only": lambda m: encode_frames(colourise(m, (0, 0, 0, 0), (0, 0, 0, 255))),
    "grey and alpha": lambda m: encode_frames(colourise(m, (255, 0), (255, 255))),
    "black on white": lambda m: encode_frames(~m),
    "soft png": lambda m: encode_frames((blur_masks(m) * 255).astype(np.uint8)),
    "soft 16-bit png": lambda m: encode_frames((blur_masks(m) * 65535).astype(np.uint16)),
    "tight crops": lambda m: encode_frames(crop_masks(m)),
    "loose crops": lambda m: encode_frames(crop_masks(m, 5)),
    "blank ends": lambda m: encode_frames(np.pad(m, ((7, 9), (0, 0), (0, 0)))),
    "npy": encode_npy,
    "npy bool": lambda m: encode_npy(m > 0),
    "npy int64": lambda m: encode_npy(m.astype(np.int64) // 255),
    "npy big-endian": lambda m: encode_npy(m.astype(">u2")),
    "npy float 0-255": lambda m: encode_npy(m.astype(np.float32)),
    "npy probabilities": lambda m: encode_npy(blur_masks(m)),
    "npy logits": lambda m: encode_npy(20 * blur_masks(m) - 10),
    "npy channel last": lambda m: encode_npy(m[..., None]),
    "npy channel first": lambda m: encode_npy(m[:, None]),
    "npy rgb first": lambda m: encode_npy(np.stack([m] * 3, 1)),
    "npy batch of one": lambda m: encode_npy(m[None, None]),
    "npy fortran order": lambda m: encode_npy(np.asfortranarray(m)),
    "npz": lambda m: wrap_file(
        capture_bytes(np.savez_compressed, masks=m, ids=np.arange(len(m)), boxes=np.ones((len(m), 4)))
    ),
    "npz of frames": lambda m: wrap_file(capture_bytes(np.savez, *crop_masks(m))),
    "coco list": lambda m: encode_json(encode_run_lengths(m)),
    "coco plain counts": lambda m: encode_json({"masks": list(map(encode_plain_run_lengths, m))}, indent=1),
    "coco numbered frames": lambda m: encode_json(
        [{"frame": n, **code} for n, code in enumerate(encode_run_lengths(m))][::-1]
    ),
    "coco annotations": encode_coco_annotations,
    "coco youtube-vis": lambda m: encode_json({"annotations": [{"segmentations": [None, *encode_run_lengths(m)]}]}),
    "coco with a byte order mark": lambda m: encode_json(encode_run_lengths(m), "utf-8-sig"),
    "coco from powershell": lambda m: encode_json(encode_run_lengths(m), "utf-16"),
    "sam 2 masklet": lambda m: encode_json({"masklet": [[None], *([code] for code in encode_run_lengths(m)), []]}),
    "hashed names": lambda m: encode_named_frames(m, lambda n: f"walk_mp4-{n}_jpg.rf.{hash_number(n)}.png"),
    "hashes at both ends": lambda m: encode_named_frames(m, lambda n: f"{hash_number(n)}_{n}_{hash_number(n + 1)}.png"),
    "short random prefixes": lambda m: encode_named_frames(m, lambda n: f"{hash_number(n)[:8]}-frame{n}.png"),
    "clock names": lambda m: encode_named_frames(
        m, lambda n: f"cam1_20240305_{('120059', '120100')[n // 25]}_{n % 25 * 40}.png"
    ),
    "clock names over midnight": lambda m: encode_named_frames(
        m, lambda n: f"{('20240305235959', '20240306000000')[n // 25]}{n % 25 * 40:03}.png"
    ),
    "unix time names": lambda m: encode_named_frames(
        m, lambda n: f"{1700000000 + n // 25}_{n % 25 * 40_000_000:09}.png"
    ),
    "with a mean image": lambda m: [*encode_frames(m), ("gei.png", encode_image(m.mean(0).astype(np.uint8)))],
    "parser palette": lambda m: encode_frames(map(apply_pascal_palette, label_body_parts(m, [13, 5, 9, 16, 18]))),
    "parser colours": lambda m: encode_frames(PASCAL[label_body_parts(m, [13, 5, 9, 16, 18])]),
    "parser greys": lambda m: encode_frames(label_body_parts(m, [50, 100, 150, 200, 255])),
    "parser labels as floats": lambda m: encode_npy(label_body_parts(m, [13, 5, 9, 16, 18]).astype(np.float32)),
    "void rim": lambda m: encode_frames(with_void_rim(m)),
    "wide void rim in a palette": lambda m: encode_frames(map(apply_pascal_palette, with_void_rim(m, 11))),
    "mots ignore region": lambda m: encode_frames(with_ignore_region(m)),
    "detector crops": lambda m: encode_frames(crop_like_detector(m)),
    "png turned by exif": lambda m: encode_with_exif_rotation(m, "PNG"),
    "webp turned by exif": lambda m: encode_with_exif_rotation(m, "WEBP"),
    "tiff turned by exif": lambda m: encode_with_exif_rotation(m, "TIFF"),
    "png with narrow pixels": lambda m: with_pixel_ratio(m.repeat(2, 2), 1, 2),
    "animated png with a default image": lambda m: encode_pages([m[9], *m], "PNG", duration=40, default_image=True),
    "mirrored video": lambda m: encode_video(m[:, :, ::-1], "mov", "png", pixels="gray", mirrored=True),
    "rotated video with narrow pixels": lambda m: encode_video(
        np.rot90(m.repeat(2, 2), -1, (1, 2)), "mov", "png", pixels="gray", rotation=90, aspect=2
    ),
    "video that starts late": lambda m: encode_timed_video(m, lambda n: 180_000 + 40 * n),
    "video with a repeated time": lambda m: encode_timed_video(m, lambda n: 40 * (n - (n == 20))),
    "video timed in bursts": lambda m: encode_timed_video(m, lambda n: n // 5 * 200 + n % 5 * 2),
    "video timed out of turn": lambda m: encode_timed_video(m, lambda n: 40 * (n ^ 1) + 40),
    "piped avi": lambda m: encode_video(m, "avi", "ffv1", pixels="gray", piped=True),
    "y4m": lambda m: encode_video(m, "yuv4mpegpipe", "rawvideo", pixels="gray"),
}

LOSSY: dict[str, Form] = {
    "jpeg": lambda m: encode_zip(encode_frames(m, "JPEG", quality=60)),
    "dark red jpeg": lambda m: encode_frames(colourise(m, (0, 0, 0), (128, 0, 0)), "JPEG"),
    "black on white jpeg": lambda m: encode_frames(~m, "JPEG"),
    "webp": lambda m: encode_frames(m, "WEBP", method=0),
    "h264 mp4": encode_video,
    "h264 avi": lambda m: encode_video(m, "avi"),
    "h264 with blank ends": lambda m: encode_video(np.pad(m, ((5, 9), (0, 0), (0, 0)))),
    "mpeg4 avi": lambda m: encode_video(m, "avi", "mpeg4"),
    "mjpeg mov": lambda m: encode_video(m, "mov", "mjpeg", pixels="yuvj420p"),
    "vp9 webm": lambda m: encode_video(m, "webm", "libvpx-vp9"),
    "h264 at 50 fps": lambda m: encode_video(m.repeat(2, 0), fps=50),
    "coco polygons": encode_coco_polygons,
    "wide pixels": lambda m: encode_video(squeeze_width(m), aspect=Fraction(4, 3)),
    "mpeg-ts": lambda m: encode_video(m, "mpegts"),
    "mpeg-ps": lambda m: encode_video(m, "mpeg", "mpeg1video"),
    "flv": lambda m: encode_video(m, "flv"),
    "wmv": lambda m: encode_video(m, "asf", "wmv2"),
    "bare h264 at 50 fps": lambda m: encode_video(m.repeat(2, 0), "h264", fps=50),
    "bare motion jpeg": lambda m: wrap_file(b"".join(data for _, data in encode_frames(m, "JPEG"))),
    "twice the size": lambda m: encode_frames(m.repeat(2, 1).repeat(2, 2)),
}


def read_walk(parts, *, fps=None, timestamps=None, purpose="identify", label=None) -> Walk:
    """An upload of masks as a checked walk. Raises WalkError with the reason to refuse it."""
    sequence = read_sequence(parts, label=label)
    return check_sequence(sequence, sequence.clock(fps, timestamps), purpose, {})

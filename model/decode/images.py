"""Still images, animations and multi-page files."""

import logging
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import count

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps

from gaitdef.model.decode.frame import Frames, create_damaged_error, translate_decoder_errors
from gaitdef.model.decode.limits import (
    MAX_FRAME_PIXELS,
    MAX_FRAMES,
    Budget,
    check_aspect,
    check_frame,
    check_frames,
    create_frame_size_error,
)

# Allow only these formats, because some of Pillow's others run external programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_DIRECT_MODES = {"1", "L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16B", "I;16L"}
_TILE_WIDTH, _TILE_LENGTH = 322, 323  # TIFF tags
# Pillow has no exception type of its own for damaged files. Its parsers raise all of these.
_PILLOW_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError),
    *(ArithmeticError, AssertionError, NotImplementedError, struct.error),
)
_PNG_HEADER = struct.Struct(">12x4sIIBB")
# PNG chunks that change the picture, or that are compressed and so need Pillow's limits.
_CHUNKS_FOR_PILLOW = (b"acTL", b"tRNS", b"eXIf", b"iCCP", b"iTXt", b"zTXt")
# Matches a pHYs chunk with no unit, which gives the pixel aspect ratio and not a print resolution.
_PNG_RATIO = re.compile(rb"pHYs(.{8})\0", re.DOTALL)

# A GIF's canvas can grow while Pillow seeks, before we can check its size. Only this global limit bounds it.
Image.MAX_IMAGE_PIXELS = MAX_FRAME_PIXELS
logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # or one upload could write thousands of warnings


def read_image(data: bytes, budget: Budget) -> Iterator[Frames]:
    if data.startswith(b"\x89PNG"):
        kind, width, height, depth, colour_type = _PNG_HEADER.unpack_from(data.ljust(_PNG_HEADER.size))
        # Require exactly one IHDR chunk: merely opening an animated PNG can allocate a canvas of the size in its last.
        if kind != b"IHDR" or data.count(b"\0\0\0\rIHDR") != 1:
            raise create_damaged_error("image")
        check_frame(height, width, "image")
        if (depth, colour_type) == (8, 0) and not any(chunk in data for chunk in _CHUNKS_FOR_PILLOW):
            budget.spend(height, width)
            yield _grey_png(data)
            return
    with _translate_pillow_errors():
        image = Image.open(BytesIO(data), formats=FORMATS)
    check_frame(image.height, image.width, "image")
    page_count = _count_pages(image, data)
    check_frames(page_count, page_count * image.height * image.width)
    seconds = 0.0
    # Skip an animated PNG's default image, which is only for viewers that cannot play the animation.
    for page in count(1 if image.info.get("default_image") else 0):
        with _translate_pillow_errors():
            try:
                image.seek(page)
            except EOFError:
                return
        budget.spend(image.height, image.width, kind="image")
        tags = getattr(image, "tag_v2", {})
        tile = tags.get(_TILE_LENGTH, 0), tags.get(_TILE_WIDTH, 0)
        if not all(isinstance(side, int) for side in tile):
            raise create_damaged_error("image")
        check_frame(*tile, "image")
        frames = _decode_page(image)
        duration = image.info.get("duration", 0) / 1000
        yield frames._replace(seconds=seconds if duration else None)
        seconds += duration


@contextmanager
def _translate_pillow_errors() -> Iterator[None]:
    with translate_decoder_errors("image", *_PILLOW_ERRORS):
        try:
            yield
        except Image.DecompressionBombError as error:
            raise create_frame_size_error("image") from error


def _count_pages(image: Image.Image, data: bytes) -> int:
    """Count pages without decoding them, stopping past `MAX_FRAMES` in a TIFF. `Budget` catches any undercount."""
    if image.format == "GIF":
        return data.count(b"\0\x21\xf9\x04")  # the graphic control extension that precedes a frame
    if image.format == "TIFF":
        with _translate_pillow_errors(), suppress(EOFError):
            # Seek one page at a time, because Pillow miscounts after a jump past the end.
            for page in range(MAX_FRAMES + 1):
                image.seek(page)
            return MAX_FRAMES + 1
    with _translate_pillow_errors():
        return int(getattr(image, "n_frames", 1))


def _grey_png(data: bytes) -> Frames:
    """Decode an 8-bit grey PNG, by far the commonest upload. libpng is faster than Pillow, and checks the CRCs."""
    with translate_decoder_errors("image", imagecodecs.PngError, ValueError):
        pixels = imagecodecs.png_decode(data)
    ratio = _PNG_RATIO.search(data)
    aspect = _compute_aspect(*struct.unpack(">II", ratio[1])) if ratio else 1.0
    return Frames(pixels[None], aspect=aspect)


def _compute_aspect(width: int, height: int) -> float:
    """The pixel aspect ratio from an image's two density values, which FFmpeg writes as a pixel's width and height."""
    aspect = width / height if width and height else 1.0
    check_aspect(aspect)
    return aspect


def _decode_page(page: Image.Image) -> Frames:
    """Decode one page, rotated upright as a viewer would show it."""
    ratio = page.info.get("jfif_density") if page.info.get("jfif_unit") == 0 else page.info.get("aspect")
    aspect = _compute_aspect(*ratio) if ratio else 1.0
    with _translate_pillow_errors():
        page.load()  # this turns a TIFF upright
        orientation = page.getexif().get(ExifTags.Base.Orientation, 1)
        image = page if orientation == 1 else ImageOps.exif_transpose(page)
        indices = None
        # Keep palette indices as possible labels, except in a GIF, whose encoder numbers colours arbitrarily, and with
        # a grey palette, whose values are coverage levels.
        if image.mode == "P" and page.format != "GIF":
            palette = image.getpalette() or []
            is_grey = palette[0::3] == palette[1::3] == palette[2::3]
            indices = None if is_grey else np.asarray(image)[None]
        if image.mode not in _DIRECT_MODES:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        pixels = np.asarray(image)[None]
    aspect = 1 / aspect if orientation in (5, 6, 7, 8) else aspect  # these orientations swap width and height
    return Frames(pixels, aspect=aspect, indices=indices, is_lossy=page.format in ("JPEG", "MPO"))

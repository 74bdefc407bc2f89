"""Pixels of any type, colour and polarity to coverage: 0 is background and 255 is body."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.decode.frame import Frames
from gaitdef.model.errors import WalkError

CLASSES = 32  # integer values that all lie below this are class labels, such as body parts
_MAX_LABELS = 64  # in one frame; an image with more values is a soft mask or a photograph
_WHITE = (255, 65535)
# Regions that the annotator left undecided: MOTS's number for them, and PASCAL VOC's colour.
_VOID = (10000, 0xE0E0C0)
_SAMPLED_PIXELS = 500 * 500  # a larger figure is subsampled to about this many pixels
_MAX_LISTED_LABELS = 24

_MIDTONES = (32, 223)
_EDGE_CONTRAST, _CODEC_NOISE = 48, 5  # grey levels
_MAX_SHADED_FRACTION = 0.003  # of a mask's pixels


class LabelMap(NamedTuple):
    marked: NDArray[np.uint8]  # (N, H, W) 255 wherever there is a label, and 0 elsewhere
    labels: list[int]
    # True if two labels are each nearly as tall as the whole figure, so they are people and not body parts.
    has_second_person: bool = False


def build_label_map(values: NDArray[Any]) -> LabelMap | None:
    """Merge all the labels into one mask. Returns None if these (N, H, W) values are not a label map."""
    rows = values.reshape(-1, values.shape[2])
    if rows.dtype == np.uint8 and np.count_nonzero(cv2.calcHist([rows[::8]], [0], None, [256], [0, 256])) > _MAX_LABELS:
        return None  # sampling every eighth row is enough to rule out most soft masks
    marked = rows != _find_background(values)
    x, y, width, height = cv2.boundingRect(marked.view(np.uint8))
    if not height or np.count_nonzero(marked) > 0.9 * marked.size:
        return None
    step = math.ceil(math.sqrt(height * width / _SAMPLED_PIXELS))
    window = np.s_[max(y - step, 0) : y + height + step : step, max(x - step, 0) : x + width + step : step]
    sample = np.ascontiguousarray(rows[window])
    distinct = _find_distinct(sample[marked[window]])
    if len(distinct) > _MAX_LABELS:
        return None
    labels = [label for label in distinct if label not in _VOID]
    if len(labels) > 1 and labels[-1] in _WHITE and labels[-2] < CLASSES:  # beside class labels, white means void
        labels.pop()
    for void in set(distinct) - set(labels):
        marked &= rows != void
    has_second_person = False
    if labels and len(distinct) > 1:
        outside = (~marked[window]).view(np.uint8)
        outline = cv2.dilate(outside, np.ones((3, 3), np.uint8)).view(np.bool_)
        heights = {label: extent for label in labels if (extent := _measure_region_height(sample == label, outline))}
        solid_pixels = sum(np.count_nonzero(sample == label) for label in heights)
        is_mostly_solid = 2 * solid_pixels > outside.size - np.count_nonzero(outside)
        # Require enough of the values to be solid regions. Lossy compression also leaves a few flat patches, but among
        # many scattered values.
        has_parts = len(heights) >= max(min(len(labels), 2), len(labels) / 4)
        if not (is_mostly_solid and has_parts) or _has_shadow(list(heights)):
            return None
        total_height = cv2.boundingRect(1 - outside)[3]
        has_second_person = sum(extent > 0.75 * total_height for extent in heights.values()) > 1
    return LabelMap((marked.view(np.uint8) * np.uint8(255)).reshape(values.shape), labels, has_second_person)


def select_label(values: NDArray[Any] | None, label: int) -> LabelMap:
    """Mark only the pixels of one label. The result's `labels` still lists every label that is present."""
    distinct = [] if values is None else _find_distinct(values[values != _find_background(values)])
    if values is None or len(distinct) > _MAX_LABELS:
        raise create_no_labels_error()
    return LabelMap(((values == label) & (label in distinct)).view(np.uint8) * np.uint8(255), distinct)


def format_labels(labels: Collection[int]) -> str:
    return ", ".join(map(str, sorted(labels)[:_MAX_LISTED_LABELS])) + (
        " and more" if len(labels) > _MAX_LISTED_LABELS else ""
    )


def format_label_advice(labels: Collection[int]) -> str:
    return f"The labels found are {format_labels(labels)}: give one person's as the option `label`."


def create_no_labels_error() -> WalkError:
    return WalkError(
        "invalid_label",
        "The option `label` picks a person from a label map or from tracks in JSON, and this upload has neither. "
        "Leave it out, or send the labels in a lossless format such as PNG.",
    )


def create_missing_label_error(label: int, labels: Collection[int]) -> WalkError:
    return (
        WalkError("invalid_label", f"Nothing has the label {label}. {format_label_advice(labels)}")
        if labels
        else create_no_labels_error()
    )


def extract_label_values(block: Frames) -> NDArray[Any] | None:
    """The (N, H, W) integers that may be labels: palette indices, grey levels, or colours as 0xRRGGBB.

    Returns None if the frames cannot be a label map.
    """
    pixels = block.pixels if block.indices is None else block.indices
    if block.is_lossy:
        return None
    if pixels.ndim == 4:
        return _pack_colours(pixels)
    if pixels.dtype.kind in "bu":
        return pixels.view(np.uint8) if pixels.dtype.kind == "b" else pixels
    # Reject fractional values. Test every sixteenth row first, which is enough to rule out most probability maps.
    if pixels.dtype.kind == "f" and any((part != np.rint(part)).any() for part in (pixels[:, ::16], pixels)):
        return None
    return pixels if pixels.min() >= 0 else None


def _pack_colours(pixels: NDArray[Any]) -> NDArray[Any] | None:
    if pixels.dtype != np.uint8 or pixels.shape[3] < 3:
        return None
    planes = cv2.split(np.ascontiguousarray(pixels).reshape(-1, *pixels.shape[2:]))
    red, green, blue = planes[:3]
    if len(planes) == 4 and planes[3].min() < 255:  # transparency marks the person instead
        return None
    if not cv2.norm(red, green, cv2.NORM_INF) and not cv2.norm(red, blue, cv2.NORM_INF):
        return red.reshape(pixels.shape[:3])
    return cv2.merge([blue, green, red, np.zeros_like(red)]).view("<u4").reshape(pixels.shape[:3])


def get_border_pixels(pixels: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([pixels[:, 0], pixels[:, -1], pixels[:, :, 0], pixels[:, :, -1]], axis=1)


def _find_background(values: NDArray[Any]) -> Any:
    """The value that covers most of the border. If there is none, as in a tight crop, the lowest value is used."""
    edge = np.sort(get_border_pixels(values), axis=None)
    median = edge[len(edge) // 2]
    return median if 2 * np.count_nonzero(edge == median) > len(edge) and median not in _VOID else values.min()


def _find_distinct(values: NDArray[Any]) -> list[int]:
    """The distinct values in ascending order. Labels come in long runs, so only each run's first value is sorted."""
    starts = np.append(values[:1], values[1:][values[1:] != values[:-1]])
    return [int(value) for value in np.unique(starts)[: _MAX_LABELS + 1]]


def _measure_region_height(region: NDArray[np.bool_], outline: NDArray[np.bool_]) -> int:
    """The region's height if it is solid and touches the background, as a body part does, and otherwise 0.

    This excludes a soft mask's levels, which are thin bands of which only the faintest touch the background.
    """
    inner = region[:-1, :-1] & region[:-1, 1:] & region[1:, :-1]
    if np.count_nonzero(inner) <= 0.4 * np.count_nonzero(region) or not (region & outline).any():
        return 0
    return cv2.boundingRect(region.view(np.uint8))[3]


def _has_shadow(regions: list[int]) -> bool:
    """Whether the regions are white and one grey, which is how background subtractors draw a person and a shadow."""
    return len(regions) == 2 and regions[1] in _WHITE


class FootageError(WalkError):
    """Pictures of a scene, where masks were expected."""

    def __init__(self, *, is_video: bool = False) -> None:
        super().__init__(
            "not_masks",
            "The upload holds ordinary video, which is read only on its own. Send one video at a time, with no other "
            "files and not in an archive."
            if is_video
            else "The upload holds photographs, not silhouettes. Send a video of the walk, such as an MP4, or "
            "segment the person and send the masks.",
        )


def is_mask(grey: NDArray[np.uint8]) -> bool:
    """Whether a frame has flat black or white and one other level, and no shading away from its edges.

    Shading is what distinguishes footage, however much of the frame is black padding.
    """
    step = max(1, len(grey) // 240)
    sample, levels = np.ascontiguousarray(grey[::step, ::step]), np.arange(256)
    counts = np.bincount(sample.ravel(), minlength=256)
    background = int(counts.argmax())
    distance = np.abs(levels - background)
    foreground = int((counts * (distance > _EDGE_CONTRAST)).argmax())
    is_plain = (distance <= 3) | ((np.abs(levels - foreground) <= 24) & (distance > _EDGE_CONTRAST))
    if _MIDTONES[0] <= background <= _MIDTONES[1] or counts[is_plain].sum() < 0.7 * sample.size:
        return False
    gradient = cv2.morphologyEx(sample, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    # Soft outlines and a codec's ringing extend about one block from an edge.
    is_near_edge = cv2.dilate(gradient, np.ones((17, 17), np.uint8)) > _EDGE_CONTRAST
    is_other_level = np.minimum(distance, np.abs(levels - foreground))[sample] > _CODEC_NOISE
    return bool(np.mean(is_other_level & (gradient > 0) & ~is_near_edge) < _MAX_SHADED_FRACTION)


def compute_coverage(block: Frames, label: int | None = None) -> LabelMap:
    """The frames' coverage, as (N, H, W), and their labels if they have any. Frames given together share one scale."""
    pixels = block.pixels
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise WalkError("invalid_values", "The masks hold NaN or infinite values. Replace them with 0.")
    values = extract_label_values(block)
    if label is not None and not block.is_chosen:
        return select_label(values, label)
    if values is not None:
        if values.dtype == np.uint8 and (binary := _binarise(values)) is not None:
            return LabelMap(_normalise_polarity(binary), [])
        if labelled := build_label_map(values):
            return labelled
    grey = _to_uint8(pixels) if pixels.ndim == 3 else _to_single_channel(pixels, block.is_video)
    binary = None if grey is values else _binarise(grey)
    return LabelMap(_normalise_polarity(_scale_soft_mask(grey, block) if binary is None else binary), [])


def _binarise(grey: NDArray[np.uint8]) -> NDArray[np.uint8] | None:
    """The frames as 0 and 255, if they have two levels at most."""
    flat = _stack_rows(grey)
    low, high = map(int, cv2.minMaxLoc(flat)[:2])
    if high - low > 1 and _count_in_range(flat, low + 1, high - 1):
        return None
    if (low, high) != (0, 255):
        flat = np.asarray(cv2.threshold(flat, low, 255, cv2.THRESH_BINARY)[1])
    return flat.reshape(grey.shape)


def _scale_soft_mask(grey: NDArray[np.uint8], block: Frames) -> NDArray[np.uint8]:
    """Frames of many levels, scaled so that the body is 255."""
    flat, high, is_float = _stack_rows(grey), int(grey.max()), block.pixels.dtype.kind == "f"
    if high < CLASSES and not is_float:  # class labels whose regions are too fine to be seen as such
        flat = np.asarray(cv2.threshold(flat, 0, 255, cv2.THRESH_BINARY)[1])
    elif _count_in_range(flat, *_MIDTONES) > 0.5 * flat.size:
        raise FootageError(is_video=block.is_video)
    elif high >= 64 and not is_float and _count_in_range(flat, 192, 255) < 0.2 * np.count_nonzero(flat >= high // 2):
        # A dark colour, blurred by compression. Its peak is ringing, so scale by its median level.
        flat = np.asarray(cv2.convertScaleAbs(flat, alpha=255 / float(np.median(flat[flat >= high // 2]))))
    return flat.reshape(grey.shape)


def _normalise_polarity(grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
    edge = get_border_pixels(grey)
    return ~grey if 2 * np.count_nonzero(edge >= 128) > edge.size else grey


def _stack_rows(grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(grey).reshape(-1, grey.shape[2])


def _count_in_range(flat: NDArray[np.uint8], low: int, high: int) -> int:
    return cv2.countNonZero(cv2.inRange(flat, (low,), (high,)))


def _to_uint8(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "b":
        return pixels.view(np.uint8)
    low, high = float(pixels.min()), float(pixels.max())
    if pixels.dtype == np.int8 and (low, high) == (-1, 0):  # 255, wrapped
        return pixels.view(np.uint8)
    if low < -0.5 or high > 65535:  # logits, or labels too large to be levels
        return (pixels > 0).view(np.uint8)
    if pixels.dtype.kind == "f" and high < 1.5:  # probabilities, perhaps overshooting after a resize
        scale = 255.0
    elif high < 300:
        scale = 1.0
    else:
        scale = 255 / (65535 if high > 49151 else high)
    scaled = np.multiply(pixels, np.float32(scale), dtype=np.float32)
    return np.asarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled), np.uint8)


def _to_single_channel(pixels: NDArray[Any], is_video: bool) -> NDArray[np.uint8]:
    """Alpha if it varies (or the second of two class scores); otherwise the distance from the background's colour."""
    if pixels.shape[3] in (2, 4):
        alpha = pixels[..., -1]
        if alpha.min() != alpha.max() or not alpha.flat[0]:
            return _to_uint8(alpha)
    if pixels.shape[3] <= 2:
        return _to_uint8(pixels[..., 0])
    count, height, width, channels = pixels.shape
    colour = np.ascontiguousarray(_to_uint8(pixels))
    background = np.median(get_border_pixels(colour)[:, ::7].reshape(-1, channels), axis=0)
    planes = cv2.split(colour.reshape(-1, width, channels))[:3]
    if np.ptp(background[:3]) > 16:
        planes = [
            cv2.absdiff(plane, np.full_like(plane, level)) for plane, level in zip(planes, background, strict=False)
        ]
        distance = np.maximum(np.maximum(planes[0], planes[1]), planes[2])
        if np.count_nonzero(distance <= 4) < 0.4 * distance.size:  # a mask's background is flat
            raise FootageError(is_video=is_video)
    else:
        extremum = np.maximum if background[0] < 128 else np.minimum
        distance = extremum(extremum(planes[0], planes[1]), planes[2])
    return np.asarray(distance, np.uint8).reshape(count, height, width)

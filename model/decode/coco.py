"""Masks in JSON: COCO annotations, and the similar lists that trackers write."""

import json
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.decode.frame import Decoded, Frames, Metadata, Timing, UnrelatedFileError, translate_decoder_errors
from gaitdef.model.decode.levels import create_missing_label_error, format_label_advice
from gaitdef.model.decode.limits import MAX_FRAMES, MAX_JSON_BYTES, MIB, Budget, check_frames, check_masks
from gaitdef.model.decode.names import MAX_NAME_LENGTH
from gaitdef.model.errors import WalkError

FORMAT_ADVICE = 'Send a list of {"size": [height, width], "counts": ...}, one per frame, or COCO annotations.'
# The longest total outline, as a multiple of the image's height plus its width. It bounds the time taken to fill
# polygons.
_MAX_OUTLINE_RATIO = 32

Item = dict[str, Any]

_LIST_KEYS = ("masks", "frames", "walk", "annotations", "masklet")
_FRAME_KEYS = ("image_id", "frame", "frame_id", "frame_idx", "frame_index")
_TRACK_KEYS = ("track_id", "instance_id", "object_id", "obj_id")
# The limit on JSON lists and objects. Each takes only two bytes to write, but far more memory to parse.
_MAX_CONTAINERS = 50 * MAX_FRAMES


# Decodes one COCO segmentation to a mask. pycocotools is avoided because its C decoder does not validate input.


def create_json_error(cause: str) -> WalkError:
    return WalkError("invalid_coco", f"{cause}. {FORMAT_ADVICE}")


def parse_numbers(values: object, cause: str) -> NDArray[np.float64]:
    """Convert a JSON list of finite numbers to an array. Anything else is refused, with `cause` as the message."""
    if not isinstance(values, list) or len(values) > MIB:
        raise create_json_error(cause)
    try:
        array = np.fromiter(values, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise create_json_error(cause) from error
    if not (np.abs(array) < 2**53).all():
        raise create_json_error(cause)
    return array


def decode_run_lengths(code: dict[str, Any], budget: Budget) -> NDArray[np.uint8]:
    height, width = _parse_size(code.get("size"), "A mask's `size` is not a height and a width", budget)
    counts = code.get("counts")
    if isinstance(counts, str):
        runs = _decompress_counts(counts)
    else:
        runs = parse_numbers(counts, "A mask's `counts` are not run lengths").astype(np.int64)
    if not len(runs) or runs.min() < 0 or runs.max() > height * width or runs.sum() != height * width:
        raise create_json_error(f"A mask's counts do not add up to its size, {height} x {width}")
    return np.repeat((np.arange(len(runs)) % 2 * 255).astype(np.uint8), runs).reshape(width, height).T


def rasterise_polygons(polygons: list[Any], image: dict[str, Any], budget: Budget) -> NDArray[np.uint8]:
    """The union of polygons, each given as x, y, x, y and so on."""
    size = [image.get("height"), image.get("width")]
    height, width = _parse_size(size, "Polygons need their image's `height` and `width`, in `images`", budget)
    mask, length = np.zeros((height, width), np.uint8), 0.0
    for polygon in polygons:
        flat = parse_numbers(polygon, "A polygon is not a list of numbers")
        if len(flat) % 2 or np.abs(flat).max(initial=0) > 2 * (height + width):
            raise create_json_error("A polygon is not pairs of x and y within its image")
        corners = np.rint(flat).astype(np.int32).reshape(-1, 2)
        length += len(corners) + np.abs(corners - np.roll(corners, 1, 0)).sum()
        if length > _MAX_OUTLINE_RATIO * (height + width):
            raise create_json_error("A frame's polygons have a longer outline than any silhouette")
        if len(corners):
            cv2.fillPoly(mask, [corners], (255,))  # fill singly, or OpenCV leaves holes where polygons overlap
    return mask


def _parse_size(raw_size: object, cause: str, budget: Budget) -> tuple[int, int]:
    size = parse_numbers(raw_size, cause)
    if len(size) != 2 or size.min() < 1:
        raise create_json_error(cause)
    height, width = int(size[0]), int(size[1])
    budget.spend(height, width)
    return height, width


def _decompress_counts(text: str) -> NDArray[np.int64]:
    """Decode COCO's compressed run lengths.

    Each character holds five bits of a value, lowest first. Bit 5 says that more characters follow, and bit 4 of the
    last character is the sign.
    """
    if not 0 < len(text) <= MIB or not text.isascii() or (ord(text[-1]) - 48) & 32:
        raise create_json_error("A mask's `counts` are not run lengths")
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    last = np.flatnonzero(codes & 32 == 0)
    lengths = np.diff(last, prepend=-1)
    first = last - lengths + 1
    runs: NDArray[np.int64] = np.add.reduceat(
        (codes & 31) << 5 * (np.arange(len(codes)) - first.repeat(lengths)), first
    )
    runs -= (codes[last] >> 4 & 1) << 5 * lengths
    # From the fourth on, a run is stored as its difference from the one two before.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def read_coco(data: bytes, budget: Budget, label: int | None) -> Decoded:
    document = _parse_json(data)
    root = document if isinstance(document, dict) else {}
    items = _select_person(_normalise_items(document, root), label)
    check_frames(len(items))
    yield _read_timing(root)
    yield Metadata({key: value for key, value in root.items() if key not in (*_LIST_KEYS, "images")})
    images = {_get_id(image, "id"): image for image in _validate_objects(root.get("images", []))}
    for item in items:
        frame = _get_id(item, *_FRAME_KEYS)
        image = images.get(frame, {})
        name = None if frame is None else str(image.get("file_name") or frame)[-MAX_NAME_LENGTH:]
        segmentation = item.get("segmentation", item)
        if not segmentation:  # trackers write null where they lost the person
            mask = np.zeros((1, 1), np.uint8)
        elif isinstance(segmentation, list):
            mask = rasterise_polygons(
                segmentation, next((candidate for candidate in (image, item) if "height" in candidate), root), budget
            )
        elif isinstance(segmentation, dict):
            mask = decode_run_lengths(segmentation, budget)
        else:
            raise create_json_error("A segmentation is neither run lengths nor polygons")
        yield Frames(mask[None], name=name, is_chosen=True)


def _parse_json(data: bytes) -> Any:
    if len(data) > MAX_JSON_BYTES or data.count(b"{") + data.count(b"[") > _MAX_CONTAINERS:
        raise WalkError(
            "upload_too_large",
            f"The JSON is over {MAX_JSON_BYTES // MIB} MiB or {_MAX_CONTAINERS:,} objects. Send one walk only.",
        )
    with translate_decoder_errors("JSON", ValueError, RecursionError):
        try:
            return json.loads(data)
        except json.JSONDecodeError as error:
            raise WalkError(
                "unreadable_file",
                f"The JSON is cut short or malformed at line {error.lineno}, column {error.colno}. Save it again.",
            ) from error


def _read_timing(root: Item) -> Timing:
    if root.get("timestamps") is not None:
        return Timing(timestamps=parse_numbers(root["timestamps"], "The JSON's `timestamps` are not numbers").tolist())
    fps = root.get("fps")
    if fps is not None and not (isinstance(fps, int | float) and 0 < fps < 2**53):
        raise WalkError("invalid_rate", "The JSON's `fps` is not a positive number. Give it unquoted, as 25.")
    return Timing(fps)


def _normalise_items(document: Any, root: Item) -> list[Item]:
    """Convert any supported layout to COCO's: one object for each mask, which may name its frame and its track."""
    raw_entries = next((root[key] for key in _LIST_KEYS if key in root), [root]) if root else document
    if not isinstance(raw_entries, list) or not any(map(_holds_masks, raw_entries)):
        raise UnrelatedFileError("invalid_coco", f"The JSON holds no masks. {FORMAT_ADVICE}")
    check_masks(len(raw_entries))
    if any(isinstance(entry, list) for entry in raw_entries):  # SAM 2: for each frame, a mask for each object
        check_frames(len(raw_entries))
        check_masks(sum(len(segmentations) for segmentations in raw_entries if isinstance(segmentations, list)))
        return [
            {"segmentation": segmentation.get("segmentation", segmentation), "frame": frame, "track_id": track}
            for frame, segmentations in enumerate(raw_entries)
            for track, segmentation in enumerate(_validate_objects(segmentations or [None]))
        ]
    entries = _validate_objects(raw_entries)
    if "segmentations" not in entries[0]:
        return entries
    items: list[Item] = []
    for index, entry in enumerate(entries):  # YouTube-VIS: for each person, a mask for each frame
        if not isinstance(segmentations := entry.get("segmentations"), list):
            raise create_json_error("A track's `segmentations` are not a list")
        check_masks(len(items) + len(segmentations))
        shared = {key: entry[key] for key in ("height", "width") if key in entry} | {"track_id": entry.get("id", index)}
        items += [
            {**shared, "frame": frame, "segmentation": segmentation} for frame, segmentation in enumerate(segmentations)
        ]
    return items


def _holds_masks(entry: object) -> bool:
    return any(
        isinstance(item, dict) and item.keys() & {"counts", "segmentation", "segmentations"}
        for item in (entry if isinstance(entry, list) else [entry])
    )


def _select_person(items: list[Item], label: int | None) -> list[Item]:
    tracks = [_get_track_id(item) for item in items]
    track_ids = {track for track in tracks if track is not None}
    if label is not None:
        if label not in track_ids:
            raise create_missing_label_error(label, track_ids)
        items = [item for item, track in zip(items, tracks, strict=True) if track == label or not item]
    frames = [frame for item in items if (frame := _get_id(item, *_FRAME_KEYS)) is not None]
    if len(set(frames)) < len(frames):
        can_choose = label is None and len(track_ids) > 1
        remedy = format_label_advice(track_ids) if can_choose else "Send one person's masks only."
        raise WalkError("several_people", f"A frame has several masks. {remedy}")
    return items


def _get_track_id(item: Item) -> int | None:
    attributes = item.get("attributes")  # where CVAT keeps the track
    track = _get_id(attributes | item if isinstance(attributes, dict) else item, *_TRACK_KEYS)
    return track if isinstance(track, int) else None


def _get_id(item: Item, *names: str) -> str | float | None:
    """The frame or track id in the first of these fields that the object has, or None if it has none of them."""
    value = next((item[name] for name in names if name in item), None)
    if value is None or isinstance(value, str | int | float):
        return value
    raise create_json_error("A frame or a track is identified by neither a number nor a name")


def _validate_objects(entries: object) -> list[Item]:
    """Validate a list of JSON objects, replacing each null with an empty object."""
    if not isinstance(entries, list) or len(entries) > _MAX_CONTAINERS:
        raise create_json_error("The JSON is not COCO masks")
    if not all(isinstance(entry, dict) or not entry for entry in entries):
        raise create_json_error("A list in the JSON holds something other than objects")
    return [entry or {} for entry in entries]

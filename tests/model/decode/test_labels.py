"""Label maps and tracks that hold several people. All walkers are synthetic."""

import io

import av
import numpy as np
import pytest

from gaitdef.model.errors import WalkError
from gaitdef.model.passes import select_usable_passes
from gaitdef.model.request import ReadRequest
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.model.upload import read_passes
from gaitdef.model.video.encoding import encode_rgb_video
from harness import formats
from harness.formats import encode_frames, encode_json, encode_run_lengths, generate_masks, read_walk

FIRST_MASKS, SECOND_MASKS = generate_masks(frames=30), np.roll(generate_masks(2, 30), 90, 2)
LABEL_MAP = np.where(FIRST_MASKS, 3, SECOND_MASKS // 255 * 7).astype(np.uint8)


def encode_tracks():
    tracks = ((3, FIRST_MASKS), (7, SECOND_MASKS))
    annotations = [
        {"image_id": n, "track_id": track, "segmentation": code}
        for track, masks in tracks
        for n, code in enumerate(encode_run_lengths(masks))
    ]
    return encode_json({"annotations": annotations})


@pytest.mark.parametrize(
    ("upload", "labels"),
    [
        (lambda: encode_frames(LABEL_MAP), (3, 7)),
        (lambda: encode_frames(map(formats.apply_pascal_palette, LABEL_MAP)), (3, 7)),
        (lambda: formats.encode_npy(np.where(LABEL_MAP, LABEL_MAP + np.int32(2000), 0)), (2003, 2007)),
        (encode_tracks, (3, 7)),
        (
            lambda: encode_json(
                {"masklet": list(zip(encode_run_lengths(FIRST_MASKS), encode_run_lengths(SECOND_MASKS), strict=True))}
            ),
            (0, 1),
        ),
        (
            lambda: encode_json(
                [{"id": n, "segmentations": encode_run_lengths(m)} for n, m in ((3, FIRST_MASKS), (7, SECOND_MASKS))]
            ),
            (3, 7),
        ),
    ],
)
def test_the_error_lists_the_labels_and_each_label_selects_its_person(upload, labels):
    parts, advice = upload(), f"{labels[0]}, {labels[1]}: .* `label`"
    for label, code in ((None, "several_people"), (5, "invalid_label")):
        with pytest.raises(WalkError, match=advice) as caught:
            select_usable_passes(read_passes(parts, ReadRequest(label=label)))
        assert caught.value.code == code
    for label, masks in zip(labels, (FIRST_MASKS, SECOND_MASKS), strict=True):
        [walk_pass] = select_usable_passes(read_passes(parts, ReadRequest(label=label)))
        assert walk_pass.walk.digest() == convert_masks_to_walk(masks).digest()


def test_two_labelled_people_who_touch_are_not_read_as_one():
    touching = np.where(FIRST_MASKS, 3, np.roll(FIRST_MASKS, 10, 2) // 255 * 7).astype(np.uint8)
    with pytest.raises(WalkError, match="3, 7") as caught:
        read_walk(formats.encode_npy(touching))
    assert caught.value.code == "several_people"


@pytest.mark.parametrize("form", ["h264 mp4", "npy probabilities", "coco list"])
def test_a_label_is_never_ignored(form):
    with pytest.raises(WalkError) as caught:
        read_passes((formats.LOSSLESS | formats.LOSSY)[form](FIRST_MASKS[:3]), ReadRequest(label=1))
    assert caught.value.code == "invalid_label"


@pytest.mark.parametrize("loss", [10, 17, 23])
def test_frames_saved_from_a_lossy_video_are_no_label_map(loss):
    with av.open(io.BytesIO(encode_rgb_video(FIRST_MASKS[..., None].repeat(3, 3), loss=loss))) as video:
        masks = np.array([frame.to_ndarray(format="gray") for frame in video.decode(video=0)])
    assert convert_masks_to_walk(masks).digest() == convert_masks_to_walk(masks > 127).digest()


@pytest.mark.parametrize("levels", [3, 4, 16])
def test_a_soft_mask_with_few_levels_is_no_label_map(levels):
    masks = np.uint8(np.rint(formats.blur_masks(FIRST_MASKS[:4]) * (levels - 1)) * 255 / (levels - 1))
    assert convert_masks_to_walk(masks).digest() == convert_masks_to_walk(masks > 127).digest()

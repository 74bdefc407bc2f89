"""Every input format of a synthetic walk decodes to the clean walk."""

import numpy as np
import pytest

from gaitdef.model.silhouette.reading import convert_masks_to_walk, read_array_walk, read_unchecked
from gaitdef.uploads import read_upload_files
from harness import formats
from harness.formats import generate_masks, read_walk

MASKS = generate_masks(frames=36)[:, 40:216, 80:272]
CLEAN = convert_masks_to_walk(MASKS)
ALIGNED = CLEAN.clip().masks


@pytest.mark.parametrize("form", formats.LOSSLESS)
def test_a_lossless_form_gives_exactly_the_clean_walk(form):
    walk = read_walk(formats.LOSSLESS[form](MASKS), purpose="enrol")
    assert np.array_equal(walk.clip().masks, ALIGNED)
    assert walk.clip().joined.all()
    assert walk.digest() == CLEAN.digest()


@pytest.mark.parametrize("form", formats.LOSSY)
def test_a_lossy_form_gives_nearly_the_clean_walk(form):
    masks = read_walk(formats.LOSSY[form](MASKS), purpose="enrol").clip().masks
    assert masks.shape == ALIGNED.shape
    assert (masks & ALIGNED).sum() / (masks | ALIGNED).sum() > 0.95


@pytest.mark.parametrize(
    "form",
    [
        formats.encode_npy,
        formats.encode_frames,
        lambda m: formats.encode_npy(m // 255),
        lambda m: formats.encode_npy(m / 255),
        lambda m: formats.encode_npy(~m),
        lambda m: formats.encode_npy(m.transpose(1, 2, 0)),
        lambda m: formats.encode_npy(np.pad(m, ((0, 0), (0, 0), (10, 10)))),
        lambda m: formats.encode_frames(np.pad(m, ((3, 3), (0, 0), (10, 10)))),
        lambda m: formats.encode_json(formats.encode_run_lengths(m)),
    ],
)
def test_an_aligned_walk_is_not_aligned_again(form):
    off_centre = np.roll(ALIGNED, 1, 2)  # aligning again would move it back
    assert np.array_equal(read_walk(form(off_centre * 255)).clip().masks, off_centre)


def test_grey_edges_of_an_aligned_walk_are_kept():
    assert len(np.unique(CLEAN.masks)) > 100
    assert np.array_equal(read_walk(formats.encode_npy(CLEAN.masks)).masks, CLEAN.masks)


def test_raw_frames_that_happen_to_be_64_pixels_square_are_aligned():
    small = np.pad(ALIGNED[:, np.arange(52) * 64 // 52][:, :, np.arange(36) * 44 // 36], ((0, 0), (6, 6), (4, 24)))
    masks = convert_masks_to_walk(small).clip().masks
    assert masks[:, 0].any(1).all()
    assert (masks & ALIGNED).sum() / (masks | ALIGNED).sum() > 0.75


def test_either_direction_is_read():
    masks = read_array_walk(MASKS[:, :, ::-1], purpose="enrol").clip().masks
    mirrored = np.roll(ALIGNED[:, :, ::-1], 1, 2)  # the centre is column 22, just right of the middle
    assert (masks & mirrored).sum() / (masks | mirrored).sum() > 0.88


def test_a_directory_and_a_file_become_parts(tmp_path):
    for name, data in formats.add_ignored_files(formats.encode_frames(MASKS, name="Zoë/{}")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert read_walk(read_upload_files(tmp_path)).digest() == CLEAN.digest()
    np.save(tmp_path / "walk.npy", MASKS)
    assert read_walk(read_upload_files(tmp_path / "walk.npy")).digest() == CLEAN.digest()


@pytest.mark.parametrize(
    "masks", [ALIGNED[:1], ALIGNED[[0, 0, 5]], np.pad(ALIGNED[:3, :30], ((1, 0), (0, 34), (0, 0)))]
)
def test_lenient_reading_keeps_an_aligned_walk_as_it_is(masks):
    for walk in (
        convert_masks_to_walk(masks),
        read_unchecked(formats.encode_npy(masks)),
        read_unchecked(formats.encode_frames(masks)),
    ):
        assert np.array_equal(walk.clip().masks, masks)


def test_lenient_reading_aligns_as_the_service_does_and_refuses_nothing():
    assert np.array_equal(read_unchecked(formats.encode_frames(MASKS[:3])).masks, read_array_walk(MASKS).masks[:3])

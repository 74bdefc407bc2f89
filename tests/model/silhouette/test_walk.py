"""The stored form, the clock and alignment, by example and by property."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gaitdef.model import synthetic
from gaitdef.model.errors import WalkError
from gaitdef.model.silhouette.align import find_body
from gaitdef.model.silhouette.measures import pack_rows
from gaitdef.model.silhouette.reading import read_array_walk, read_unchecked
from gaitdef.model.silhouette.walk import LONG_GAP, Walk
from harness import formats
from harness.formats import generate_masks, read_walk

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
seeds = st.integers(0, 2**32)


@st.composite
def walks(draw):
    steps = draw(st.lists(st.sampled_from([0.5, 1, 1, 1, 2, 3, 40]), min_size=1, max_size=30))
    masks = np.random.default_rng(draw(seeds)).integers(0, 256, (len(steps), 64, 44), np.uint8)
    return Walk(masks, np.cumsum(steps, dtype=np.float64), draw(st.floats(5, 120)))


@seeded
@given(walks())
def test_a_stored_walk_round_trips(walk):
    restored = Walk.from_bytes(walk.to_bytes())
    assert (restored.masks.tobytes(), restored.frames.tolist(), restored.fps) == (
        walk.masks.tobytes(),
        list(walk.frames),
        walk.fps,
    )


def test_version_1_of_the_stored_form_stays_readable():
    stored = b"GDWK\1\0\2\0\0\0" + struct.pack("<d", 30) + zlib.compress(struct.pack("<2d", 3, 5) + b"\xc8" * 5632)
    walk = Walk.from_bytes(stored)
    assert (walk.fps, walk.frames.tolist(), walk.masks.shape, walk.masks.min()) == (30, [3, 5], (2, 64, 44), 200)
    for damaged in (stored[:5], stored[:-3], stored[:4] + b"\2" + stored[5:]):
        with pytest.raises(ValueError, match="stored walk"):
            Walk.from_bytes(damaged)


@seeded
@given(walks())
def test_a_clip_is_monotonic_at_25_fps_and_splits_only_at_long_gaps(walk):
    indices, joined = walk.timeline()
    intervals = np.diff(walk.frames) / walk.fps
    gap_count = int((intervals > LONG_GAP).sum())
    assert (np.diff(indices) >= 0).all()
    assert (~joined).sum() == gap_count
    assert abs(joined.sum() - 25 * intervals[intervals <= LONG_GAP].sum()) <= 0.51 * (gap_count + 1)
    is_original = indices % 1 == 0
    assert np.array_equal(walk.clip().masks[is_original], walk.masks[indices[is_original].astype(int)] > 127)


@seeded
@given(walks())
def test_rows_hold_the_masks_bit_for_bit(walk):
    assert np.array_equal(pack_rows(walk.masks)[..., None] >> np.arange(44, dtype=np.uint64) & 1, walk.masks > 127)


@seeded
@given(st.integers(0, 47), st.integers(1, 4), st.lists(st.integers(0, 90), min_size=4, max_size=4))
def test_alignment_fills_the_height_centres_the_mass_and_ignores_position(frame, zoom, margins):
    mask = generate_masks()[frame].repeat(zoom, 0).repeat(zoom, 1)
    aligned = find_body(mask).mask
    assert aligned[0].any()
    assert aligned[-1].any()
    assert aligned[:, :22].sum() <= aligned.sum() / 2 <= aligned[:, :23].sum()
    assert np.array_equal(find_body(np.pad(formats.crop_masks([mask])[0], np.reshape(margins, (2, 2)))).mask, aligned)


@seeded
@given(seeds, st.floats(0.02, 0.45))
def test_run_lengths_decode_as_pycocotools_wrote_them(seed, density):
    masks = np.random.default_rng(seed).random((2, 64, 44)) < density * 0.7
    masks[1, :, 5:30] = False  # long runs take several characters
    assert np.array_equal(read_unchecked(formats.encode_json(formats.encode_run_lengths(masks))).masks > 0, masks)


@seeded
@given(st.permutations(range(8)), st.integers(0, 10**12), st.sampled_from(["{}", "{:06}", "cam7_{}_mask", "é/f ({})"]))
def test_frames_are_ordered_by_number_however_they_arrive(order, first, pattern):
    masks = generate_masks()[:8, 40:216, 180:300]
    parts = [(pattern.format(first + index) + ".png", formats.encode_image(masks[index])) for index in order]
    assert read_unchecked(parts).digest() == read_unchecked(formats.encode_npy(masks)).digest()


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("form", ["tar.gz", "stored zip", "gif", "multi-page tiff", "npz", "coco list", "ffv1 video"])
def test_damaged_bytes_give_a_walk_or_a_refusal(form):
    data = formats.LOSSLESS[form](generate_masks(frames=26)[:, 40:216:2, 100:252:2])[0][1]
    rng = np.random.default_rng(0)
    refused_count = 0
    for _ in range(15):
        try:
            assert read_walk(formats.wrap_file(formats.corrupt_bytes(data, rng))).frames_used >= 24
        except WalkError:
            refused_count += 1
    assert refused_count


@pytest.mark.parametrize("view", [*range(0, 181, 18), 270])
def test_synthetic_walkers_can_be_enrolled_from_every_side(view):
    for person in (view, view + 1):
        assert read_array_walk(synthetic.render_walk(person, frames=50, view=view), purpose="enrol").frames_used >= 48


def test_synthetic_walks_are_repeatable_and_differ_by_person_and_take():
    first = synthetic.render_walk(3, frames=2)
    assert np.array_equal(first, synthetic.render_walk(3, frames=2))
    assert not np.array_equal(first, synthetic.render_walk(4, frames=2))
    assert not np.array_equal(first, synthetic.render_walk(3, frames=2, take=1))

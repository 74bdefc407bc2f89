"""Valid and invalid frame rates and timestamps in files. All walkers are synthetic."""

import numpy as np
import pytest

from gaitdef.model.errors import WalkError
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from harness import formats
from harness.formats import generate_masks, read_walk

MASKS = generate_masks(frames=60)[:, 40:216]
CLEAN = convert_masks_to_walk(MASKS).clip().masks
HALVED = convert_masks_to_walk(MASKS[::2], fps=12.5).clip().masks


def encode_npz(**arrays):
    return formats.wrap_file(formats.capture_bytes(np.savez, **arrays))


@pytest.mark.parametrize("milliseconds", [lambda n: 1000, lambda n: 100 + n % 30 * 40, lambda n: n * n * 10])
def test_fps_overrides_the_timestamps_in_the_file(milliseconds):
    assert np.array_equal(read_walk(formats.encode_timed_video(MASKS, milliseconds), fps=25).clip().masks, CLEAN)


def test_a_timestamp_reset_is_named_as_the_cause():
    with pytest.raises(WalkError, match=r"jumps back at frame 31.*`fps`") as caught:
        read_walk(formats.encode_timed_video(MASKS, lambda n: 100 + n % 30 * 40))
    assert caught.value.code == "invalid_rate"


def test_a_real_gap_survives_the_repair_of_a_repeated_time():
    kept = np.delete(np.arange(60), [40, 41, 42])
    walk = read_walk(formats.encode_timed_video(MASKS[kept], lambda n: 40 * int(kept[n] - (n == 10))))
    assert walk.frames / walk.fps == pytest.approx(kept / 25, abs=0.005)


@pytest.mark.parametrize("timing", [{"fps": 12.5}, {"frame_rate": [12.5]}, {"timestamps": np.arange(30) * 0.08}])
def test_an_npz_states_its_rate(timing):
    assert np.array_equal(read_walk(encode_npz(masks=MASKS[::2], **timing)).clip().masks, HALVED)


def test_an_npz_rate_is_overridden_by_fps_and_must_be_a_number():
    assert np.array_equal(read_walk(encode_npz(fps=0, masks=MASKS), fps=25).clip().masks, CLEAN)
    with pytest.raises(WalkError, match="`fps` is not one number"):
        read_walk(encode_npz(fps="fast", masks=MASKS))


def test_the_rate_in_json_is_that_of_the_frame_numbers():
    annotations = [{"image_id": n, "segmentation": code} for n, code in enumerate(formats.encode_run_lengths(MASKS))]
    assert np.array_equal(
        read_walk(formats.encode_json({"fps": 25, "annotations": annotations[::2]})).clip().masks, HALVED
    )


def test_a_recorders_segments_may_be_joined():
    halves = [formats.encode_video(half, "mpegts", "mpeg2video")[0][1] for half in (MASKS[:30], MASKS[30:])]
    masks = read_walk(formats.wrap_file(b"".join(halves)), fps=25).clip().masks
    assert (masks & CLEAN).sum() / (masks | CLEAN).sum() > 0.95


def test_an_excerpt_that_is_cut_inside_a_frame_at_each_end_is_read():
    [(_, stream)] = formats.encode_video(MASKS, "mpegts", "mpeg2video")
    walk = read_walk(formats.wrap_file(stream[188 * 20 : -1000]))
    assert 40 < walk.frames_used < 60
    assert walk.fps == 25

"""Tracks from an endless stream. Every scene here is synthetic."""

from contextlib import closing
from io import BytesIO

import av
import numpy as np

from gaitdef.model import synthetic
from gaitdef.model.decode.source import FrameSource
from gaitdef.model.request import VideoOptions
from gaitdef.model.tracking import PassTracker
from gaitdef.model.video.encoding import encode_rgb_video
from harness.scenes import STUB_NETWORKS, Crossing, render_scene


def track_frames(frames, region=None):
    """Each track with the time at which it was returned, and the most detections that were held of one person."""
    tracks, max_detections = [], 0
    with av.open(BytesIO(encode_rgb_video(frames))) as container, closing(PassTracker(STUB_NETWORKS)) as driver:
        source = FrameSource(container, VideoOptions(), region)
        for frame in source.read_frames((packet, None) for packet in container.demux()):
            tracks += [(frame.seconds, track) for track in driver.update(frame)]
            max_detections = max([max_detections, *(len(tracklet.detections) for tracklet in driver.tracker.active)])
        return tracks + [(None, track) for track in driver.flush()], max_detections


def test_a_track_is_returned_as_soon_as_its_person_has_left():
    [(returned_at, [walk])], _ = track_frames([*render_scene([Crossing(1)]), *render_scene([])])
    assert 0 < returned_at - walk.end < 1


def test_someone_who_stays_is_returned_once_and_takes_bounded_memory():
    in_place_masks, background = synthetic.render_walk(1, frames=1000, travel=0), render_scene([])[0, :, :352]
    [(returned_at, track)], max_detections = track_frames(
        np.where(mask[..., None] > 0, np.uint8(40), background) for mask in in_place_masks
    )
    assert returned_at < 17 and track[0].end - track[0].start > 10 and max_detections < 400


def test_no_one_outside_the_region_is_seen():
    frames = np.concatenate([render_scene([Crossing(1)]), render_scene([])], 1)
    assert track_frames(frames, (0, 240, 400, 480))[0] == []
    assert len(track_frames(frames, (0, 0, 400, 240))[0]) == 1

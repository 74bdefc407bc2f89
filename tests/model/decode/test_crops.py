"""A frame's square crops equal the same part of its whole picture."""

import av
import cv2
import numpy as np
import pytest

from gaitdef.model.decode.source import Converter, Frame

PICTURE = cv2.resize(np.random.default_rng(0).integers(30, 226, (6, 8, 3), np.uint8), (320, 240))


@pytest.mark.parametrize(
    ("pixel_format", "colorspace", "rotate", "pixel_aspect", "region"),
    [
        ("yuv420p", "ITU709", 0, 1, None),
        ("yuvj422p", "ITU601", 90, 1, (20, 40, 200, 300)),
        ("yuv420p10le", "ITU709", 180, 2, None),
        ("gray", None, 270, 0.75, None),
        ("bgr24", None, 0, 1, (100, 0, 999, 999)),
    ],
)
def test_a_crop_matches_the_whole_picture(pixel_format, colorspace, rotate, pixel_aspect, region):
    decoded = av.VideoFrame.from_ndarray(PICTURE, "rgb24").reformat(format=pixel_format, dst_colorspace=colorspace)
    converter = Converter(decoded, pixel_aspect, rotate, region)
    frame = Frame(decoded=decoded, converter=converter, timestamp=0, position=None)
    crop, inside = frame.crop_square(-40, 20, 160, 80)
    expected = cv2.resize(frame.to_image()[20:180, :120], (60, 80), interpolation=cv2.INTER_AREA)
    assert inside == (20, 0, 80, 80) and not crop[:, :20].any()
    assert np.abs(crop[:, 20:] - expected.astype(int)).mean() < 2.5
    assert frame.crop_square(-160, 20, 160, 80) is None

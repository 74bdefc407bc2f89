"""Writes a video, and a copy of one with each person's outline and a caption drawn on it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from io import BytesIO
from typing import NamedTuple

import av
import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from gaitdef.model.decode.source import Frame, Image
from gaitdef.model.decode.timeline import DEFAULT_FPS
from gaitdef.model.decode.video import VideoFile
from gaitdef.model.request import VideoOptions

GREEN, AMBER, RED = (52, 211, 153), (251, 191, 36), (248, 113, 113)


class Annotation(NamedTuple):
    caption: str
    colour: tuple[int, int, int]
    outlines: Mapping[int, Sequence[ArrayLike]]  # by the frame's index: polygons of (x, y) points


def encode_rgb_video(
    frames: Iterable[NDArray[np.uint8]], fps: float = 25, container: str = "mp4", rotation: int = 0, loss: int = 22
) -> bytes:
    """RGB frames as H.264, or as VP9 in WebM. A player would turn them anticlockwise by `rotation` degrees.

    `loss` is the encoder's constant rate factor, at which 0 is lossless. The frames' sides must be even.
    """
    file = BytesIO()
    with av.open(file, "w", container) as output:
        rate = Fraction(fps).limit_denominator(1001)
        if container == "webm":
            stream = output.add_stream("libvpx-vp9", rate, {"deadline": "realtime", "cpu-used": "8", "crf": str(loss)})
        else:
            stream = output.add_stream("libx264", rate, {"preset": "superfast", "crf": str(loss)})
        assert isinstance(stream, av.VideoStream)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            if not index:
                stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def annotate_video(data: bytes, annotations: Sequence[Annotation], options: VideoOptions) -> bytes:
    """An MP4 with no audio, whose frames have the size of the first in `data`, and its median frame rate."""
    by_frame: dict[int, list[tuple[Annotation, Sequence[ArrayLike]]]] = defaultdict(list)
    for annotation in annotations:
        indices = sorted(annotation.outlines)
        step = (
            int(np.diff(indices).min()) if len(indices) > 1 else 1
        )  # the tracker skips some of a fast camera's frames
        for index in indices:
            for shown_index in range(index, index + step):
                by_frame[shown_index].append((annotation, annotation.outlines[index]))

    def read_frames() -> Iterator[Frame]:
        with closing(VideoFile(BytesIO(data), options)) as video:
            yield from video.read_frames()

    def draw_frames() -> Iterator[Image]:
        for frame in read_frames():
            image = frame.to_image()
            image = image[: len(image) // 2 * 2, : image.shape[1] // 2 * 2].copy()
            for annotation, outline in by_frame[frame.index]:
                _draw_annotation(image, annotation, outline)
            yield image

    intervals = np.diff([frame.seconds for frame in read_frames()])
    return encode_rgb_video(draw_frames(), 1 / float(np.median(intervals)) if len(intervals) else DEFAULT_FPS)


def _draw_annotation(image: Image, annotation: Annotation, outline: Sequence[ArrayLike]) -> None:
    polygons, size = [np.asarray(points, np.int32) for points in outline], max(len(image) / 1300, 0.35)
    cv2.polylines(image, polygons, True, annotation.colour, max(round(2 * size), 1), cv2.LINE_AA)
    left, top, width, _ = cv2.boundingRect(np.concatenate(polygons))
    (text_width, text_height), descent = cv2.getTextSize(annotation.caption, cv2.FONT_HERSHEY_SIMPLEX, size, 1)
    x = max(min(left + (width - text_width) // 2, image.shape[1] - text_width), 0)
    y = max(top - descent - 4, text_height)
    cv2.rectangle(image, (x - 2, y - text_height), (x + text_width + 2, y + descent), annotation.colour, cv2.FILLED)
    cv2.putText(image, annotation.caption, (x, y), cv2.FONT_HERSHEY_SIMPLEX, size, (0, 0, 0), 1, cv2.LINE_AA)

"""Renders passes: boxes, animations, and stills for a report."""

import base64
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model import picture
from gaitdef.model.concurrency import checkpoint
from gaitdef.model.kernels import run_in_thread
from gaitdef.model.passes import Pass
from gaitdef.service.pipeline.service import Service
from gaitdef.service.schemas.responses import PICTURE_FRAMES, Box, DrawnPass, Picture

_SILHOUETTE_COUNT, _STILL_COUNT = 10, 3


class Exhibit(NamedTuple):
    """One pass's images, as data URLs."""

    silhouettes: str
    stills: list[str]  # none if the upload is masks


def list_boxes(walk_pass: Pass, with_outlines: bool) -> list[Box]:
    return [
        Box(
            seconds=round(detection.seconds, 3),
            frame=detection.frame_index,
            outline=[points.tolist() for points in detection.outline] if with_outlines else None,
            **detection.body.box._asdict(),
        )
        for detection in walk_pass.detections
    ]


def draw_passes(service: Service, passes: Sequence[Pass], exhibits: Mapping[int, Exhibit] = {}) -> list[DrawnPass]:
    stills = {number: exhibit.stills[_STILL_COUNT // 2] for number, exhibit in exhibits.items() if exhibit.stills}
    return [
        DrawnPass.of(
            walk_pass,
            picture=draw_picture(service, walk_pass.masks, walk_pass.seconds, walk_pass.dropped),
            boxes=list_boxes(walk_pass, False),
            still=stills.get(walk_pass.number),
        )
        for walk_pass in passes
    ]


def draw_picture(
    service: Service, masks: NDArray[np.uint8], seconds: NDArray[np.float64], dropped: dict[int, str]
) -> Picture:
    checkpoint()
    schedule = service.embedder.info.registration
    frames = run_in_thread(
        lambda: picture.draw_frames(masks[:PICTURE_FRAMES], seconds[:PICTURE_FRAMES], dropped, schedule)
    )
    return Picture(
        png=base64.b64encode(picture.encode_sprite_sheet(frames)).decode(),
        frames=len(frames),
        fps=picture.compute_frame_rate(seconds),
    )


def draw_exhibits(passes: Sequence[Pass]) -> dict[int, Exhibit]:
    """The images of each usable pass, by its number."""
    exhibits = {}
    for walk_pass in passes:
        if walk_pass.walk:
            silhouettes = np.hstack(_sample_evenly(list(walk_pass.walk.masks), _SILHOUETTE_COUNT))
            stills = [detection.still for detection in walk_pass.detections if detection.still]
            exhibits[walk_pass.number] = Exhibit(
                build_data_url(cv2.imencode(".png", 255 - silhouettes)[1].tobytes(), "png"),
                [build_data_url(still, "jpeg") for still in _sample_evenly(stills, _STILL_COUNT)] if stills else [],
            )
    return exhibits


def _sample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """`count` of the `items`, evenly spaced, excluding the very first and last."""
    return [items[len(items) * (2 * index + 1) // (2 * count)] for index in range(count)]


def build_data_url(encoded_image: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(encoded_image).decode()}"

"""Scenes with known answers, composed of real walkers who are cut out of KTH and Human3.6M videos."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from gaitdef.model.passes import Pass
from gaitdef.model.video.encoding import encode_rgb_video

_BOX_COLOURS = ((255, 40, 40), (40, 255, 40), (60, 60, 255), (255, 255, 0))


class Cutout(NamedTuple):
    """One frame's person. The coordinates are the source video's."""

    pixels: np.ndarray
    mask: np.ndarray
    x: float
    y: float
    height: float


class Walker(NamedTuple):
    person: str
    cutouts: list[Cutout]
    speed: float  # body heights a frame, positive to the right


class Actor(NamedTuple):
    """A walker in a scene. They move from `start` to `end`, each an x, a y and a height, from `first_frame` on."""

    walker: Walker
    start: tuple[float, float, float]
    end: tuple[float, float, float]
    first_frame: int = 0
    frames: slice = slice(None)  # of the walker's cutouts, which are shown


class Scene(NamedTuple):
    video: bytes
    fps: float
    positions: list[dict[str, tuple[float, float, float]]]  # for each frame, the x, y and height of each person in it


def cut_out_walker(person: str, file: Path, walk_pass: Pass) -> Walker:
    """The usable frames of `walk_pass`, which was read from `file`."""
    kept = [detection for index, detection in enumerate(walk_pass.detections) if index not in walk_pass.dropped]
    height = walk_pass.height
    by_index, cutouts = {detection.frame_index: detection for detection in kept}, []
    with av.open(file) as container:
        for index, frame in takewhile(lambda item: item[0] <= max(by_index), enumerate(container.decode(video=0))):
            if detection := by_index.get(index):
                pixels = frame.to_ndarray(format="rgb24")
                mask = cv2.fillPoly(np.zeros(pixels.shape[:2], np.float32), detection.outline, 1)
                cutouts.append(Cutout(pixels, cv2.GaussianBlur(mask, (3, 3), 0.6), *detection.position[:2], height))
    return Walker(person, cutouts, (cutouts[-1].x - cutouts[0].x) / height / len(cutouts))


def turn_walker(walker: Walker, direction: int) -> Walker:
    """Mirrors `walker` if needed. `direction` is 1 for rightwards, and -1 for leftwards."""
    if direction * walker.speed >= 0:
        return walker
    cutouts = [
        Cutout(pixels[:, ::-1], mask[:, ::-1], mask.shape[1] - x, y, height)
        for pixels, mask, x, y, height in walker.cutouts
    ]
    return Walker(walker.person, cutouts, -walker.speed)


def join_walkers(walkers: Sequence[Walker]) -> Walker:
    """One person's passes as one longer walk to the right. The stride jumps where two passes meet."""
    cutouts = [cutout for walker in walkers for cutout in turn_walker(walker, 1).cutouts]
    return Walker(walkers[0].person, cutouts, abs(walkers[0].speed))


def cross_scene(walker: Walker, x: float, y: float, height: float, direction: int, first_frame: int = 0) -> Actor:
    """`walker` at their own pace, passing `x` halfway."""
    reach = direction * abs(walker.speed) * height * len(walker.cutouts) / 2
    return Actor(turn_walker(walker, direction), (x - reach, y, height), (x + reach, y, height), first_frame)


def compose_scene(
    actors: Sequence[Actor], size: tuple[int, int], fps: float, *, has_boxes: bool = False, pillar_width: int = 0
) -> Scene:
    """Later `actors` are in front. `has_boxes` burns in a box and a caption on each, as recorders do."""
    random, (width, height) = np.random.default_rng(0), size
    texture = cv2.resize(random.normal(0, 9, (height // 16, width // 16)), size, interpolation=cv2.INTER_CUBIC)
    wall = np.where(np.arange(height)[:, None, None] < 0.6 * height, (190, 182, 168), (150, 152, 156))
    backgrounds = [(wall + (texture + random.normal(0, 2, texture.shape))[..., None]).astype(np.uint8) for _ in "12345"]
    frame_count = max(actor.first_frame + len(actor.walker.cutouts) for actor in actors)
    positions: list[dict[str, tuple[float, float, float]]] = [{} for _ in range(frame_count)]

    def draw_frames() -> Iterator[np.ndarray]:
        for frame_index, frame_positions in enumerate(positions):
            image, boxes = backgrounds[frame_index % len(backgrounds)].copy(), []
            for walker, start, end, first_frame, shown in actors:
                if (index := frame_index - first_frame) in range(len(walker.cutouts))[shown]:
                    x, y, body_height = np.linspace(start, end, len(walker.cutouts))[index].tolist()
                    boxes.append(_paste_cutout(image, walker.cutouts[index], x, y, body_height))
                    frame_positions[walker.person] = x, y, body_height
            image[:, (width - pillar_width) // 2 : (width + pillar_width) // 2] = (120, 110, 100)
            for number, (box, colour) in enumerate(zip(boxes * has_boxes, _BOX_COLOURS, strict=False)):
                cv2.rectangle(image, box, colour, 3)
                cv2.putText(image, f"ID {number}", (box[0], box[1] - 6), cv2.FONT_HERSHEY_SIMPLEX, 0.8, colour, 2)
            yield image

    return Scene(encode_rgb_video(draw_frames(), fps), fps, positions)


def _paste_cutout(
    image: np.ndarray, cutout: Cutout, x: float, y: float, body_height: float
) -> tuple[int, int, int, int]:
    """Returns the left, top, width and height of the pasted body."""
    scale = body_height / cutout.height
    transform = np.array([[scale, 0, x - scale * cutout.x], [0, scale, y - scale * cutout.y]])
    source_box = np.reshape(cv2.boundingRect((cutout.mask > 0).astype(np.uint8)), (2, 2)).cumsum(0)
    corners = np.clip(source_box * scale + transform[:, 2], 0, image.shape[1::-1]).astype(int)
    (left, top), (width, height) = corners[0].tolist(), (corners[1] - corners[0]).tolist()
    if width and height:
        transform[:, 2] -= left, top
        pixels, alpha = (cv2.warpAffine(source, transform, (width, height)) for source in cutout[:2])
        window = image[top : top + height, left : left + width]
        window[:] = cv2.blendLinear(pixels, window, alpha, 1 - alpha)
    return left, top, width, height


def compose_abreast(walkers: Sequence[Walker], fps: float, *, has_boxes: bool) -> Scene:
    """A row of four at 720p. At 10 fps they turn on the spot and grow, as if approaching. At 25 they walk right."""
    frame_count, actors = min(90, *(len(walker.cutouts) for walker in walkers)), []
    for offset, walker in zip((-1.5, -0.5, 0.5, 1.5), walkers, strict=True):
        walker = walker._replace(cutouts=walker.cutouts[:frame_count])
        if fps < 20:
            actors.append(Actor(walker, *((640 + 0.45 * offset * height, 360, height) for height in (260, 520))))
        else:
            actors.append(cross_scene(walker._replace(speed=0.03), 640 + 0.65 * offset * 220, 400, 220, 1))
    return compose_scene(actors, (1280, 720), fps, has_boxes=has_boxes)


def compose_crossings(behind: Walker, in_front: Walker) -> Iterator[Scene]:
    """`in_front` comes the other way, and then overtakes at 1.5 times their own pace."""
    faster = [in_front.cutouts[int(index)] for index in np.arange(0, len(in_front.cutouts), 1.5)]
    for other, direction in ((in_front, -1), (in_front._replace(cutouts=faster, speed=1.5 * in_front.speed), 1)):
        lead = (len(behind.cutouts) - len(other.cutouts)) // 2  # so that they meet halfway
        actors = [
            cross_scene(behind, 320, 175, 190, 1, max(-lead, 0)),
            cross_scene(other, 320, 185, 200, direction, max(lead, 0)),
        ]
        yield compose_scene(actors, (640, 360), 25)


def compose_pillars(first: Walker, second: Walker) -> Iterator[Scene]:
    """`first` passes behind a pillar. Then they stop behind it, and `second` comes out on the same side."""
    actor, half = cross_scene(first, 320, 180, 200, 1), len(first.cutouts) // 2
    yield compose_scene([actor], (640, 360), 25, pillar_width=90)
    other_half = len(second.cutouts) // 2
    other = cross_scene(second, 320, 180, 200, -1, max(half - other_half, 0))._replace(frames=np.s_[other_half:])
    actor = actor._replace(first_frame=max(other_half - half, 0), frames=np.s_[:half])
    yield compose_scene([actor, other], (640, 360), 25, pillar_width=90)


def compose_pair(first: Walker, second: Walker) -> Scene:
    """Two people at 1080p, who walk opposite ways without overlapping."""
    actors = [cross_scene(first, 960, 280, 360, 1), cross_scene(second, 960, 780, 420, -1)]
    return compose_scene(actors, (1920, 1080), 25)


def find_people(scene: Scene, boxes: Sequence[dict]) -> set[str]:
    """The people whom `boxes`, from /tracks, are clearly on."""
    people = set()
    for box in boxes:
        centre = (box["left"] + box["right"]) / 2
        offsets = {person: abs(x - centre) / height for person, (x, _, height) in scene.positions[box["frame"]].items()}
        near = [person for person, offset in offsets.items() if offset < 0.2]
        people.update(near if len(near) == 1 else ())
    return people


def measure_coverage(scene: Scene, tracks: Sequence[dict]) -> dict[str, float]:
    """For each person, the fraction of their frames within 0.1 s of a box of one track that holds only them."""
    coverage = {}
    for person in scene.positions[0]:
        seconds = np.flatnonzero([person in frame_positions for frame_positions in scene.positions]) / scene.fps
        own = [track["boxes"] for track in tracks if find_people(scene, track["boxes"]) == {person}]
        gaps = (np.abs(seconds[:, None] - [box["seconds"] for box in boxes]).min(1) for boxes in own)
        coverage[person] = max((float((gap < 0.099).mean()) for gap in gaps), default=0)
    return coverage

"""MediaPipe's pose detector and pose landmarker, run by LiteRT. Several threads may call either at once."""

from queue import Empty, SimpleQueue

import cv2
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from gaitdef.model.decode.source import Image
from gaitdef.model.silhouette.align import Box

DETECTOR_PIXELS, SEGMENTER_PIXELS = 224, 256  # the side of each network's input

# The detector has this many anchors in each cell of three square grids.
_ANCHORS_BY_GRID_SIZE = {28: 2, 14: 2, 7: 6}
_HIP_COLUMNS, _CROWN_COLUMNS = np.s_[4:6], np.s_[6:8]  # of its regressors: a body's centre, and a point above its head
_MIN_SCORE = 0.25  # it is low because the segmenter verifies each box
_BOX_ASPECT, _DUPLICATE_IOU = 0.3, 0.3
_MIN_PRESENCE = 0.5


class _LiteRtNetwork:
    def __init__(self, model: bytes) -> None:
        self._model = model
        self._idle: SimpleQueue[Interpreter] = SimpleQueue()  # an interpreter serves one thread at a time

    def _run(self, pixels: NDArray[np.float32], *output_indices: int) -> list[NDArray[np.float32]]:
        try:
            interpreter = self._idle.get_nowait()
        except Empty:
            interpreter = Interpreter(model_content=self._model, num_threads=1)
            interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels[None])
        interpreter.invoke()
        details = interpreter.get_output_details()
        outputs = [interpreter.get_tensor(details[index]["index"])[0] for index in output_indices]
        self._idle.put(interpreter)
        return outputs


class PoseDetector(_LiteRtNetwork):
    """Returns a box for each upright person in a crop. It finds those from a quarter to the whole of its height."""

    _anchors = np.concatenate(
        [
            (np.indices((size, size)).T.reshape(-1, 2).repeat(count, 0) + 0.5) * DETECTOR_PIXELS / size
            for size, count in _ANCHORS_BY_GRID_SIZE.items()
        ]
    )

    def __call__(self, crop: Image) -> list[Box]:
        regressors, logits = self._run(cv2.resize(crop, (DETECTOR_PIXELS,) * 2) / np.float32(127.5) - 1, 0, 1)
        centres, axes = self._anchors + regressors[:, _HIP_COLUMNS], regressors[:, _CROWN_COLUMNS]
        dx, dy = (axes - regressors[:, _HIP_COLUMNS]).T
        scores = (1 + np.tanh(logits[:, 0] / 2)) / 2 * (-dy > np.abs(dx))
        half_sizes = np.hypot(dx, dy)[:, None] * (_BOX_ASPECT, 1)
        kept = cv2.dnn.NMSBoxes(np.c_[centres - half_sizes, 2 * half_sizes], scores, _MIN_SCORE, _DUPLICATE_IOU)
        edges = np.c_[centres - half_sizes, centres + half_sizes] * len(crop) / DETECTOR_PIXELS
        return [Box(*map(round, edges[index])) for index in kept]


class PoseSegmenter(_LiteRtNetwork):
    """Returns the mask of the person at the centre of a crop, without shadows, reflections or other people."""

    def __call__(self, crop: Image) -> NDArray[np.bool_] | None:
        presence, logits = self._run(np.divide(crop, 255, dtype=np.float32), 1, 2)
        return logits[..., 0] > 0 if presence.item() >= _MIN_PRESENCE else None

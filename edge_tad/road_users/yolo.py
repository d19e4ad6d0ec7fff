"""Finds road users with a user's YOLO11 or YOLOX graph, trained on COCO's 80 classes."""

from pathlib import Path

import numpy as np

from edge_tad.arrays import Array
from edge_tad.backends.contract import Backend, Runner
from edge_tad.errors import ModelError
from edge_tad.road_users.boxes import RoadUsers, distinct
from edge_tad.video.frame import HEIGHT, WIDTH, Frame

_CLASSES = 80
_ROAD_USERS = [0, 1, 2, 3, 5, 7]  # person first; then bicycle, car, motorcycle, bus, truck
_LOWEST_SCORE = 0.1
_PADDING = 114  # the grey that both families were trained with
_FREE_SIDE = 640  # for a graph that takes any size
_YOLOX_STRIDES = (8, 16, 32)


class Yolo:
    """Holds no state, so every stream can share one."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        shape = runner.inputs[0].shape if len(runner.inputs) == 1 else ()
        if len(shape) != 4 or shape[0] not in (1, None) or shape[1] != 3 or "float" not in runner.inputs[0].dtype:
            raise ModelError("it is not a YOLO graph: it should take one float image of 1 x 3 x height x width")
        self._height, self._width = shape[2] or _FREE_SIDE, shape[3] or _FREE_SIDE
        self._any_size = shape[2] is None and shape[3] is None
        self._dtype = runner.inputs[0].dtype
        output = runner.run(np.full((1, 3, self._height, self._width), _PADDING, self._dtype))[0]
        self._yolox = output.ndim == 3 and output.shape[2] == 5 + _CLASSES
        if not self._yolox and not (output.ndim == 3 and output.shape[1] == 4 + _CLASSES):
            raise ModelError(
                f"its output of shape {output.shape} is neither YOLO11's (1, 84, n) nor YOLOX's (1, n, 85): "
                "export a COCO detection model without NMS"
            )
        # YOLOX exports either offsets from each cell, which stay small, or boxes in pixels.
        self._offsets = self._yolox and float(output[0, :, 0].max()) < self._width / 2

    @classmethod
    def load(cls, path: Path, backend: Backend) -> "Yolo":
        if path.suffix.lower() in (".pt", ".pth"):
            raise ModelError(f"{path}: this is a PyTorch checkpoint; export it to ONNX first")
        try:
            return cls(backend.load(path.read_bytes()))
        except OSError as error:
            raise ModelError(f"{path}: {error.strerror}") from None
        except ModelError as error:
            raise ModelError(f"{path}: {error}") from error

    def find(self, frame: Frame) -> RoadUsers:
        image = frame.colour(self._width, self._height)
        found = self.detect(image)
        scale = np.tile(np.array([WIDTH / image.shape[1], HEIGHT / image.shape[0]], np.float32), 2)
        return RoadUsers(found.boxes_xyxy * scale, found.scores, found.people)

    def detect(self, bgr: Array) -> RoadUsers:
        """The road users in an image that fits the graph's input, in that image's pixels."""
        rows, columns = bgr.shape[:2]
        height, width = (-rows // 32 * -32, -columns // 32 * -32) if self._any_size else (self._height, self._width)
        batch = np.full((1, 3, height, width), _PADDING, self._dtype)
        batch[0, :, :rows, :columns] = (bgr if self._yolox else bgr[:, :, ::-1]).transpose(2, 0, 1)
        if self._yolox:
            cells = self._runner.run(batch)[0][0]
            classes = cells[:, 5:][:, _ROAD_USERS] * cells[:, 4:5]
        else:
            batch /= 255
            cells = self._runner.run(batch)[0][0].T
            classes = cells[:, 4:][:, _ROAD_USERS]
        kept = np.flatnonzero(classes.max(axis=1) > _LOWEST_SCORE)
        centres, sides = cells[kept, :2].astype(np.float32), cells[kept, 2:4].astype(np.float32)
        if self._offsets:
            corners, strides = _yolox_cells(kept, height, width)
            centres, sides = (centres + corners) * strides, np.exp(sides) * strides
        boxes = np.clip(np.hstack([centres - sides / 2, centres + sides / 2]), 0, [columns, rows, columns, rows])
        classes = classes[kept].astype(np.float32)
        return distinct(RoadUsers(boxes.astype(np.float32), classes.max(axis=1), classes.argmax(axis=1) == 0))


def _yolox_cells(indices: Array, height: int, width: int) -> tuple[Array, Array]:
    """The column and row (n, 2) and the stride (n, 1) of the output cells with these indices."""
    strides = np.array(_YOLOX_STRIDES)
    starts = np.cumsum([0, *((height // strides) * (width // strides))])
    levels = np.searchsorted(starts, indices, side="right") - 1
    rows, columns = np.divmod(indices - starts[levels], width // strides[levels])
    return np.stack([columns, rows], axis=1), strides[levels, None]

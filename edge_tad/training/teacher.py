"""Labels video with YOLOX, made steadier by several views of each frame and by following boxes through time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import onnx

from edge_tad.arrays import Array
from edge_tad.backends.choice import cpu_backend
from edge_tad.road_users.boxes import RoadUsers, best_pairs, distinct, overlaps
from edge_tad.road_users.yolo import Yolo
from edge_tad.video.canvas import HEIGHT, WIDTH
from edge_tad.video.frame import Frame
from edge_tad.video.views import View

VEHICLE, PERSON, UNSURE = 0, 1, 2
_VIEWS = ((448, 288, False), (640, 416, True), (832, 544, False))  # width, height, mirrored
_SURE, _SURE_IF_MOVING = 0.38, 0.15
_LONGEST_MISS = 5  # frames


class Teacher:
    def __init__(self, yolox: Path) -> None:
        model = onnx.load(yolox)
        if model.graph.output[0].type.tensor_type.shape.dim[2].dim_value != 85:
            raise ValueError(f"{yolox} is not a YOLOX graph, and shipped weights may learn from no other")
        for side, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
            side.dim_param = name
        model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "cells"
        self._yolo = Yolo(cpu_backend().load(model.SerializeToString(), threads=1))

    def look(self, frame: Frame) -> RoadUsers:
        """The boxes of all views, averaged where they agree, in canvas pixels."""
        colour = frame.colour(View(*frame.fitted(*_VIEWS[-1][:2]), "bgr"))
        views = []
        for width, height, mirrored in _VIEWS:
            found = self._yolo.detect(cv2.resize(colour[:, ::-1] if mirrored else colour, (width, height)))
            boxes = found.boxes_xyxy * np.tile([WIDTH / width, HEIGHT / height], 2)
            if mirrored:
                boxes[:, [2, 0]] = WIDTH - boxes[:, [0, 2]]
            views.append((boxes, found.scores, found.people))
        pooled = RoadUsers(*(np.concatenate(parts) for parts in zip(*views, strict=True)))
        best = distinct(pooled)
        votes = (overlaps(best.boxes_xyxy, pooled.boxes_xyxy) > 0.5) * pooled.scores
        votes *= best.people[:, None] == pooled.people
        support = votes.sum(axis=1)
        boxes = votes @ pooled.boxes_xyxy / np.maximum(support, 1e-6)[:, None]
        return RoadUsers(boxes, (best.scores + support / len(_VIEWS)) / 2, best.people)


@dataclass
class _Chain:
    person: bool
    frames: list[int] = field(default_factory=list)
    boxes: list[Array] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    def expected(self, frame: int) -> Array:
        back = max(0, len(self.frames) - 4)
        step = (self.boxes[-1] - self.boxes[back]) / max(1, self.frames[-1] - self.frames[back])
        box: Array = self.boxes[-1] + np.tile((step[:2] + step[2:]) / 2, 2) * (frame - self.frames[-1])
        return box

    def is_sure(self) -> bool:
        boxes = np.array(self.boxes)
        centres, size = (boxes[:, :2] + boxes[:, 2:]) / 2, np.median(boxes[:, 2:] - boxes[:, :2])
        moves = len(boxes) >= 6 and np.linalg.norm(centres[-1] - centres[0]) > 1.5 * size
        return bool(np.quantile(self.scores, 0.75) > (_SURE_IF_MOVING if moves else _SURE))


def labels_of_stills(found: RoadUsers) -> Array:
    """Rows of left, top, right, bottom and kind."""
    return np.column_stack([found.boxes_xyxy, np.where(found.scores > _SURE, found.people, UNSURE)])


def labels_along_tracks(found: Sequence[RoadUsers]) -> list[Array]:
    """The same rows for consecutive frames. A box is as sure as its track, and a track's short gaps are filled."""
    rows: list[list[Array]] = [[] for _ in found]
    for chain in _chains(found):
        frames = np.arange(chain.frames[0], chain.frames[-1] + 1)
        boxes = np.column_stack([np.interp(frames, chain.frames, side) for side in np.array(chain.boxes).T])
        boxes[1:-1] = (boxes[:-2] + 2 * boxes[1:-1] + boxes[2:]) / 4
        kind = int(chain.person) if len(chain.frames) >= 3 and chain.is_sure() else UNSURE
        for frame, box in zip(frames, boxes, strict=True):
            rows[frame].append(np.append(box, kind))
    return [np.array(labels).reshape(-1, 5) for labels in rows]


def _chains(found: Sequence[RoadUsers]) -> list[_Chain]:
    chains: list[_Chain] = []
    alive: list[_Chain] = []
    for index, users in enumerate(found):
        alive = [chain for chain in alive if index - chain.frames[-1] <= _LONGEST_MISS]
        affinity = overlaps(np.array([chain.expected(index) for chain in alive]).reshape(-1, 4), users.boxes_xyxy)
        affinity *= np.array([chain.person for chain in alive], bool)[:, None] == users.people
        owners = {int(column): alive[row] for row, column in zip(*best_pairs(affinity, 0.3), strict=True)}
        for column, box in enumerate(users.boxes_xyxy):
            if (chain := owners.get(column)) is None:
                chain = _Chain(bool(users.people[column]))
                chains.append(chain)
                alive.append(chain)
            chain.frames.append(index)
            chain.boxes.append(box)
            chain.scores.append(float(users.scores[column]))
    return chains

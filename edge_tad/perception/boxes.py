"""Boxes of road users, and the geometry they share."""

from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.perception.patches import Snapshot
from edge_tad.video.frames import Frame

KINDS = ("vehicle", "two_wheeler", "person")
VEHICLE, TWO_WHEELER, PERSON = range(3)


@dataclass(frozen=True)
class Detections:
    boxes_xyxy: Array  # float32 (n, 4)
    scores: Array  # float32 (n,), 0..1
    kinds: Array  # (n,), indices into KINDS


class ObjectDetector(Protocol):
    """Looks at one camera's frames, in order."""

    sure_score: float  # enough to start a track

    def find(self, frame: Frame) -> Detections:
        """The road users in `frame`, in canvas pixels."""

    def look_ahead(self, frame: Frame) -> None:
        """Does early, on any thread, as much of `find` as needs no earlier frame."""

    def overlook(self, frame: Frame) -> None:
        """Takes note of a frame whose road users are not wanted."""


def intersections(first_xyxy: Array, second_xyxy: Array) -> Array:
    """The area that each of the first boxes shares with each of the second: (n, m)."""
    low = np.maximum(first_xyxy[:, None, :2], second_xyxy[None, :, :2])
    sides = np.maximum(np.minimum(first_xyxy[:, None, 2:], second_xyxy[None, :, 2:]) - low, 0)
    shared: Array = sides[..., 0] * sides[..., 1]
    return shared


def areas(boxes_xyxy: Array) -> Array:
    area: Array = (boxes_xyxy[:, 2] - boxes_xyxy[:, 0]) * (boxes_xyxy[:, 3] - boxes_xyxy[:, 1])
    return area


def sizes(boxes_xyxy: Array) -> Array:
    size: Array = np.sqrt(np.maximum(areas(boxes_xyxy), 1))
    return size


def centres(boxes_xyxy: Array) -> Array:
    centre: Array = (boxes_xyxy[:, :2] + boxes_xyxy[:, 2:]) / 2
    return centre


def box_iou(first_xyxy: Array, second_xyxy: Array) -> Array:
    """Intersection over union of each pair: (n, m)."""
    shared = intersections(first_xyxy, second_xyxy)
    ratio: Array = shared / np.maximum(areas(first_xyxy)[:, None] + areas(second_xyxy) - shared, 1e-6)
    return ratio


def nms(found: Detections, most_overlap: float = 0.5, at_most: int = 100) -> Detections:
    """Keeps the best box of each group that covers one road user, best first."""
    corners = (
        found.boxes_xyxy[:, :2] + (found.kinds == PERSON)[:, None] * 1e5
    )  # far apart, so a rider never removes the bicycle
    xywh = np.concatenate([corners, found.boxes_xyxy[:, 2:] - found.boxes_xyxy[:, :2]], axis=1)
    kept = np.asarray(cv2.dnn.NMSBoxes(xywh.tolist(), found.scores.tolist(), 0, most_overlap), np.intp)[:at_most]
    return Detections(found.boxes_xyxy[kept], found.scores[kept], found.kinds[kept])


def greedy_match(affinity: Array, least: float) -> tuple[Array, Array]:
    """Rows and columns matched one to one, best first, among those with an affinity above `least`."""
    rows, columns = np.nonzero(affinity > least)
    order = np.argsort(-affinity[rows, columns], kind="stable")
    pairs: dict[int, int] = {}
    taken = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return np.fromiter(pairs, np.intp), np.fromiter(pairs.values(), np.intp)


@dataclass(frozen=True)
class Traffic:
    ids: Array  # (n,); they start again after a break in the video
    boxes_xyxy: Array  # (n, 4), on the canvas
    velocities: Array  # (n, 2), in each one's own sizes a second, with the camera's shake taken out
    now: Snapshot

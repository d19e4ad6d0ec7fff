"""TGU-Net: scores a fixed camera's frames by how badly a U-Net predicts the road users in them."""

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from edge_tad.arrays import Array
from edge_tad.backends.contract import Backend, Runner
from edge_tad.bundle.manifest import Manifest
from edge_tad.bundle.reading import Bundle
from edge_tad.road_users.boxes import Finder, RoadUsers
from edge_tad.scorers.contract import Evidence, ScorerFactory
from edge_tad.scorers.finders import load_finders
from edge_tad.scorers.masked_psnr import HIGHEST_DB, masked_error
from edge_tad.stopwatch import Stopwatch
from edge_tad.video.frame import HEIGHT, WIDTH, Frame

_MARGIN = 2  # pixels around each box: most of the error lies on a road user's outline
_SMOOTHED_FRAMES = 5  # a median of these, so that a dropped or repeated frame is no accident


def load(bundle: Bundle, backend: Backend, yolo: Path | None) -> ScorerFactory:
    manifest, predictor = bundle.manifest, bundle.load("predictor", backend)
    asked = manifest.preprocessing
    if manifest.psnr_over is None or predictor.inputs[0].shape[1:] != (asked.history, asked.width, asked.width, 3):
        raise bundle.error("its preprocessing and psnr_over do not describe its predictor")
    if manifest.psnr_over == "unmasked" and yolo:
        raise bundle.error("it was fitted with no mask, so it has no use for an object detector")
    finders = None if manifest.psnr_over == "unmasked" else load_finders(bundle, backend, yolo, traffic_lights=True)
    return partial(TguScorer, manifest, predictor, finders)


def mask_boxes(found: RoadUsers, side: int) -> Array:
    """From the canvas to whole pixels of the predicted frame."""
    boxes = found.boxes_xyxy * side / [WIDTH, HEIGHT, WIDTH, HEIGHT]
    return np.hstack([np.floor(boxes[:, :2]) - _MARGIN, np.ceil(boxes[:, 2:]) + _MARGIN]).clip(0, side).astype(np.int32)


class TguScorer:
    def __init__(
        self, manifest: Manifest, predictor: Runner, finders: Callable[[], Finder] | None, stopwatch: Stopwatch
    ) -> None:
        self._predictor, self._stopwatch = predictor, stopwatch
        self._over, self._side = manifest.psnr_over, manifest.preprocessing.width
        self._finder = finders() if finders else None
        self._earlier: deque[Array] = deque(maxlen=manifest.preprocessing.history)
        # The mask takes in the earlier frames' boxes too, or a road user that the detector loses would be invisible.
        self._boxes: deque[Array] = deque(maxlen=manifest.preprocessing.history + 1)
        self._recent: deque[tuple[float, float]] = deque(maxlen=_SMOOTHED_FRAMES)

    def step(self, frame: Frame) -> Evidence | None:
        true, earlier = frame.squashed_rgb(self._side), list(self._earlier)
        self._earlier.append(true)
        self._stopwatch.lap("resize")
        if self._finder:
            self._boxes.append(mask_boxes(self._finder.find(frame), self._side))
            boxes = np.concatenate(self._boxes)
            self._stopwatch.lap("road users")
        else:
            boxes = np.array([[0, 0, self._side, self._side]])
        if len(earlier) != self._earlier.maxlen:
            return None
        psnr_db, worst = self._psnr(np.stack(earlier), true, boxes) if len(boxes) else (HIGHEST_DB, None)
        self._recent.append((-psnr_db, frame.time_s))
        strength = sorted(value for value, _ in self._recent)[(len(self._recent) - 1) // 2]
        box = None if worst is None else frame.in_picture(worst * [WIDTH, HEIGHT, WIDTH, HEIGHT] / self._side)
        return Evidence(strength, self._recent[0][1], box, "unexpected motion", -psnr_db)

    def _psnr(self, earlier: Array, true: Array, boxes_xyxy: Array) -> tuple[float, Array | None]:
        """Also gives the box with the most error."""
        predicted = self._predictor.run(earlier[None])[0][0]
        self._stopwatch.lap("predictor")
        error, in_boxes = masked_error(predicted, true, boxes_xyxy)
        self._stopwatch.lap("masked PSNR")
        psnr_db = error.spread_over(true.size) if self._over == "frame" else error.psnr_db
        return psnr_db, boxes_xyxy[in_boxes.argmax()] if self._finder else None

"""TGU-Net: scores a fixed camera's frames by the masked PSNR with which a U-Net predicts the road users in them."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from statistics import median_low

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.inference.backends import Runner
from edge_tad.inference.cuda.kernels import masked_psnr
from edge_tad.inference.cuda.memory import DeviceArray, Tensor, on_device, stacked
from edge_tad.inference.manifest import Manifest
from edge_tad.perception.boxes import Detections, ObjectDetector
from edge_tad.perception.yolo import Yolo
from edge_tad.scorers.contract import Scorer, ScorerFactory, ScorerOutput, StreamOptions
from edge_tad.scorers.loading import Loader
from edge_tad.video.frames import Frame
from edge_tad.video.pictures import HEIGHT, WIDTH, ResizeSpec

HIGHEST_DB = 60.0  # for identical frames, and for a mask with nothing in it

SMOOTHED_FRAMES = 5  # a median of these, so that a dropped or repeated frame is no accident
_MARGIN = 2  # pixels around each box: most of the error lies on a road user's outline
_CANVAS_XYXY = np.array([WIDTH, HEIGHT, WIDTH, HEIGHT])

NewDetector = Callable[[], ObjectDetector]


@dataclass(frozen=True)
class SquaredError:
    total: float  # grey levels squared, over all three channels
    count: int  # of the values summed

    @property
    def psnr_db(self) -> float:
        return self.spread_over(self.count)

    def spread_over(self, count: int) -> float:
        """The PSNR if the same error were shared among `count` values, as when the rest of the frame is zeroed."""
        return min(10 * math.log10(255**2 * count / self.total), HIGHEST_DB) if self.total else HIGHEST_DB


def masked_error(predicted: Tensor, true: Tensor, boxes_xyxy: Array) -> tuple[SquaredError, Array]:
    """Over all the boxes, each pixel once; and the sum in each box. Boxes are whole pixels, far edges left out."""
    if isinstance(predicted, DeviceArray):
        shape = 1, *true.shape
        (sums,) = masked_psnr(predicted.reshape(*shape), on_device(true).reshape(*shape), boxes_xyxy[None])
        return SquaredError(float(sums[0]), int(sums[1])), sums[3:]
    return _on_host(predicted, np.asarray(true), boxes_xyxy)


def error_map(predicted: Tensor, true: Tensor, boxes_xyxy: Array) -> Array:
    """The size of each pixel's error, and 0 outside the boxes."""
    squares = _squares(np.asarray(predicted).reshape(true.shape), np.asarray(true))
    return np.sqrt(squares) * _mask(squares, boxes_xyxy)


def _on_host(predicted: Array, true: Array, boxes_xyxy: Array) -> tuple[SquaredError, Array]:
    squares = _squares(predicted, true)
    boxes = np.clip(boxes_xyxy, 0, true.shape[1::-1] * 2)
    sums = cv2.integral(squares, sdepth=cv2.CV_64F)
    left, top, right, bottom = boxes.T
    in_boxes = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    mask = _mask(squares, boxes)
    return SquaredError(float(squares[mask].sum(dtype=np.float64)), np.count_nonzero(mask) * true.shape[2]), in_boxes


def _squares(predicted: Array, true: Array) -> Array:
    return cv2.transform(np.square(cv2.subtract(predicted, true, dtype=cv2.CV_32F)), np.ones((1, true.shape[2])))


def _mask(image: Array, boxes_xyxy: Array) -> Array:
    mask = np.zeros(image.shape, bool)
    for left, top, right, bottom in boxes_xyxy.tolist():
        mask[top:bottom, left:right] = True
    return mask


def load(loader: Loader) -> ScorerFactory:
    bundle = loader.bundle
    manifest = bundle.manifest
    asked = manifest.preprocessing
    predictor = loader.graph("predictor")
    if manifest.psnr_over is None or predictor.inputs[0].shape[1:] != (asked.history, asked.width, asked.width, 3):
        raise bundle.error("its preprocessing and psnr_over do not describe its predictor")
    if manifest.psnr_over == "unmasked" and loader.yolo:
        raise bundle.error("it was fitted with no mask, so it has no use for an object detector")
    return partial(TguScorer, manifest, predictor, mask_detectors(loader))


def mask_detectors(loader: Loader) -> NewDetector | None:
    return None if loader.bundle.manifest.psnr_over == "unmasked" else loader.object_detectors(traffic_lights=True)


def resize_spec(side: int) -> ResizeSpec:
    return ResizeSpec(side, side, "rgb")


def mask_boxes(found: Detections, side: int) -> Array:
    """From the canvas to whole pixels of the predicted frame."""
    boxes = found.boxes_xyxy * side / _CANVAS_XYXY
    return np.hstack([np.floor(boxes[:, :2]) - _MARGIN, np.ceil(boxes[:, 2:]) + _MARGIN]).clip(0, side).astype(np.int32)


@dataclass(frozen=True)
class _Prediction:
    error: float  # minus the PSNR, in dB
    worst_xyxy: Array | None = None  # the box with the most error
    heat: Callable[[], Array] | None = None


@dataclass
class _KeptFrame:
    time_s: float
    image: Tensor
    boxes_xyxy: Array | Callable[[], Array]  # of its road users, or how to find them if that has been put off
    error: float | None = None  # None until there are enough frames to predict it from
    skipped: bool = False  # then its error is the last one that was measured


class TguScorer(Scorer):
    """After a frame that is not calm, it does the work that was skipped, so that skipping moves no alert."""

    def __init__(
        self, manifest: Manifest, predictor: Runner, new_detector: NewDetector | None, options: StreamOptions
    ) -> None:
        self._predictor = predictor
        self._detector = new_detector() if new_detector else None
        self._options = options
        self._psnr_over = manifest.psnr_over
        self._side = manifest.preprocessing.width
        self._run_length = manifest.preprocessing.history + 1
        self._frames: deque[_KeptFrame] = deque(maxlen=self._run_length + SMOOTHED_FRAMES - 1)

    def step(self, frame: Frame) -> ScorerOutput | None:
        self._keep(frame)
        if len(self._frames) < self._run_length:
            return None
        run = self._run(frames_ago=0)
        predict = cache(partial(self._predicted, run))
        prediction = self._measured(run, predict)
        if prediction.error >= self._options.calm_below and self._go_back():
            prediction = self._measured(run, predict)  # its mask has grown
        run[-1].error = prediction.error
        recent = {kept.time_s: kept.error for kept in list(self._frames)[-SMOOTHED_FRAMES:] if kept.error is not None}
        worst = prediction.worst_xyxy
        return ScorerOutput(
            strength=median_low(recent.values()),
            onset_s=min(recent),
            box_xyxy=None if worst is None else frame.in_picture(worst * _CANVAS_XYXY / self._side),
            label="unexpected motion",
            raw=prediction.error,
            may_skip=prediction.error < self._options.calm_below,
            heat=prediction.heat,
        )

    def look_ahead(self, frame: Frame) -> None:
        frame.rendered(resize_spec(self._side))
        if self._detector:
            self._detector.look_ahead(frame)

    def skip(self, frame: Frame) -> None:
        last_error = self._frames[-1].error
        kept = self._keep(frame, skipped=True)
        kept.error = last_error

    def _keep(self, frame: Frame, skipped: bool = False) -> _KeptFrame:
        image = frame.rendered(resize_spec(self._side))
        self._options.stopwatch.lap("resize")
        kept = _KeptFrame(frame.time_s, image, self._boxes(frame, skipped), skipped=skipped)
        self._frames.append(kept)
        return kept

    def _boxes(self, frame: Frame, skipped: bool) -> Array | Callable[[], Array]:
        """Only YOLO is put off. The built-in detector costs little."""
        detector = self._detector
        if detector is None:
            return np.array([[0, 0, self._side, self._side]])
        if skipped and isinstance(detector, Yolo):
            find = detector.deferred(frame)
            without_picture = frame.detached(colour=False)
            return lambda: self._in_zones(without_picture, find())
        return self._in_zones(frame, detector.find(frame))

    def _in_zones(self, frame: Frame, found: Detections) -> Array:
        self._options.stopwatch.lap("road users")
        return mask_boxes(found, self._side)[self._options.zones.hold(frame, found.boxes_xyxy)]

    def _go_back(self) -> bool:
        """Finds the road users in the skipped frames, and measures the recent ones. False if none was left to do."""
        if not any(kept.skipped for kept in self._frames):
            return False
        for kept in self._frames:
            if callable(kept.boxes_xyxy):
                kept.boxes_xyxy = kept.boxes_xyxy()
        for frames_ago, kept in enumerate(reversed(self._frames)):
            if kept.skipped and frames_ago < SMOOTHED_FRAMES:
                run = self._run(frames_ago)
                kept.error = self._measured(run, partial(self._predicted, run)).error
            kept.skipped = False
        return True

    def _run(self, frames_ago: int) -> list[_KeptFrame]:
        """A frame, after those that predict it."""
        return list(self._frames)[-self._run_length - frames_ago :][: self._run_length]

    def _predicted(self, run: list[_KeptFrame]) -> Tensor:
        earlier = stacked([kept.image for kept in run[:-1]])
        (predicted,) = self._predictor.run_in_place(earlier.reshape(1, *earlier.shape))
        self._options.stopwatch.lap("predictor")
        return predicted

    def _measured(self, run: list[_KeptFrame], predict: Callable[[], Tensor]) -> _Prediction:
        # The mask takes in the earlier frames' boxes too, or a road user that the detector loses would be invisible.
        masking = run if self._detector else run[-1:]
        mask_xyxy = np.concatenate([kept.boxes_xyxy for kept in masking if not callable(kept.boxes_xyxy)])
        if not len(mask_xyxy):
            return _Prediction(-HIGHEST_DB)
        predicted = predict()
        true = run[-1].image
        error, in_boxes = masked_error(predicted.reshape(*true.shape), true, mask_xyxy)
        self._options.stopwatch.lap("masked PSNR")
        psnr_db = error.spread_over(math.prod(true.shape)) if self._psnr_over == "frame" else error.psnr_db
        worst_xyxy = mask_xyxy[in_boxes.argmax()] if self._detector else None
        return _Prediction(-psnr_db, worst_xyxy, partial(error_map, predicted, true, mask_xyxy))

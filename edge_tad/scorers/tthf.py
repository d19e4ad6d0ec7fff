"""TTHF: scores a dashcam's frames by how well each pair of them matches descriptions of accidents."""

import math
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from edge_tad.arrays import Array
from edge_tad.backends.contract import Backend, Runner
from edge_tad.bundle.manifest import Manifest
from edge_tad.bundle.reading import Bundle
from edge_tad.scorers.contract import Evidence, ScorerFactory
from edge_tad.stopwatch import Stopwatch
from edge_tad.video.frame import HEIGHT, WIDTH, Frame

_SMOOTHING = 0.3
_CALM = 0.1  # the score from which the smoothing starts
_TINY = 1e-6
_LAG_S = 0.3
_ATTENDED = 0.5  # of the way from the least attended patch to the most


def load(bundle: Bundle, backend: Backend, yolo: Path | None) -> ScorerFactory:
    manifest, encoder = bundle.manifest, bundle.load("image_encoder", backend)
    side, prompts = manifest.preprocessing.width, len(manifest.prompts)
    temporal = bundle.load("temporal", backend)
    if encoder.inputs[0].shape[1:] != (side, side, 3) or bundle.reference("temporal")[1][1].shape[1] != prompts:
        raise bundle.error("its preprocessing and prompts do not describe its graphs")
    return partial(TthfScorer, manifest, encoder, temporal)


def strength_of(score: float) -> float:
    """The log odds. A threshold that was extrapolated on the score itself could lie past 1, and never be reached."""
    return math.log((score + _TINY) / (1 - score + _TINY))


def squashed(frame: Frame, side: int) -> Array:
    """With Pillow's filter, which the published weights were trained on and OpenCV has no twin of."""
    return np.array(Image.fromarray(frame.whole_rgb()).resize((side, side), Image.Resampling.BILINEAR))


class TthfScorer:
    def __init__(self, manifest: Manifest, encoder: Runner, temporal: Runner, stopwatch: Stopwatch) -> None:
        self._side, self._prompts = manifest.preprocessing.width, manifest.prompts
        self._encoder, self._temporal, self._stopwatch = encoder, temporal, stopwatch
        self._last: list[Array] | None = None  # so that each frame is encoded once
        self._smoothed = _CALM

    def step(self, frame: Frame) -> Evidence | None:
        image = squashed(frame, self._side)[None]
        self._stopwatch.lap("resize")
        last, self._last = self._last, [image, *self._encoder.run(image)]
        self._stopwatch.lap("image encoder")
        if last is None:
            return None
        score, fine, attention = (output[0] for output in self._temporal.run(*last, *self._last))
        self._stopwatch.lap("temporal branch")
        self._smoothed += _SMOOTHING * (float(score) - self._smoothed)
        box = frame.in_picture(attended_box(attention))
        return Evidence(
            strength_of(self._smoothed), frame.time_s - _LAG_S, box, self._prompts[fine[:-1].argmax()], float(score)
        )


def attended_box(attention: Array) -> Array:
    """Around the most attended patch and the well attended ones that adjoin it, in canvas pixels."""
    grid = attention.reshape(math.isqrt(len(attention)), -1)
    _, regions, extents, _ = cv2.connectedComponentsWithStats(np.uint8(grid >= grid.min() + _ATTENDED * np.ptp(grid)))  # type: ignore[call-overload]
    left, top, width, height = extents[regions.flat[grid.argmax()], :4]
    return np.array([left, top, left + width, top + height]) * [WIDTH, HEIGHT, WIDTH, HEIGHT] / len(grid)

"""Runs users' own models: an ONNX graph over a sliding window of frames, or a scorer written in Python."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Protocol

import numpy as np

from edge_tad.arrays import Array
from edge_tad.errors import ModelError
from edge_tad.inference.backends import Runner
from edge_tad.inference.cuda.memory import Tensor, stacked
from edge_tad.inference.manifest import (
    FORMAT_VERSION,
    Calibration,
    Camera,
    Manifest,
    Preprocessing,
    Provenance,
    Window,
)
from edge_tad.scorers.contract import Scorer, ScorerFactory, ScorerOutput, StreamOptions
from edge_tad.scorers.loading import Loader
from edge_tad.scorers.tthf import strength_of
from edge_tad.video.clock import PERIOD_S, slot
from edge_tad.video.frames import Frame
from edge_tad.video.pictures import ResizeSpec

WINDOW_SCORER = "window"  # the scorer's name in a bundle, and its graph's
PYTHON_SCORER = "python"
SIDES = range(32, 2049)  # of a frame, as a bundle's preprocessing allows
_ROUNDING = 5e-7  # a softmax in float32 may pass 0 or 1 by this much


def calibration_at(threshold: float, is_probability: bool = True) -> Calibration:
    """An alert begins at `threshold`. At 0.5, each level of risk begins where the probability reaches its score."""
    method = f"the model's own threshold of {threshold:g}"
    if not is_probability:
        step = abs(threshold) or 1
        return Calibration(threshold - step, threshold, threshold + step / 2, threshold + step, method)
    if not 0 < threshold < 1:
        raise ModelError(f"the threshold is {threshold:g}, and should be between 0 and 1")
    typical, low, medium, high = (strength_of(threshold) + strength_of(score) for score in (0.1, 0.5, 0.7, 0.85))
    return Calibration(typical, low, medium, high, method)


def load(loader: Loader) -> ScorerFactory:
    bundle = loader.bundle
    if loader.yolo:
        raise bundle.error("it scores whole pictures, so it has no use for an object detector")
    runner = loader.graph(WINDOW_SCORER)
    size = bundle.manifest.preprocessing
    window = bundle.manifest.window
    if window is None or runner.inputs[0].shape != (1, window.frames, size.height, size.width, 3):
        raise bundle.error("its preprocessing and window do not describe its graph")
    classes = np.atleast_1d(bundle.reference(WINDOW_SCORER)[1][0]).shape[-1]
    if not -classes <= window.index < classes:
        raise bundle.error(f"its window's index is {window.index}, and its graph gives {classes} values")
    return partial(WindowScorer, window, ResizeSpec(size.width, size.height, "rgb"), runner)


def value_of(output: Array, window: Window) -> float:
    """The probability of a crash, or the model's own score. Of a row for each frame, the last one counts."""
    row = np.atleast_1d(output).astype(float)
    row = row.reshape(-1, row.shape[-1])[-1]
    if window.output == "logits":
        row = row / window.temperature
        is_one_for_each_class = window.per_class and len(row) > 1
        row = np.exp(row - np.logaddexp.reduce(row)) if is_one_for_each_class else np.exp(-np.logaddexp(0, -row))
    value = float(row[window.index])
    return 1 - value if window.index_is_normal else value


class WindowScorer(Scorer):
    """Each place in the window takes the sampled frame that is nearest to it in time."""

    def __init__(self, window: Window, spec: ResizeSpec, runner: Runner, options: StreamOptions) -> None:
        self._window = window
        self._spec = spec
        self._runner = runner
        self._stopwatch = options.stopwatch
        self._ages_s = np.linspace(window.span_s, 0, window.frames)
        self._recent: deque[tuple[float, Tensor]] = deque(maxlen=math.ceil(window.span_s / PERIOD_S) + 2)
        self._last: tuple[int, ScorerOutput] | None = None  # the stride in which the graph last ran, and its output

    def step(self, frame: Frame) -> ScorerOutput | None:
        across, down = (0.5 - (0.5 - bar) * self._window.crop for bar in frame.bars)
        self._recent.append((frame.time_s, replace(frame, bars=(across, down)).rendered(self._spec)))
        self._stopwatch.lap("resize")
        if frame.time_s - self._recent[0][0] < self._window.span_s - PERIOD_S / 2:
            return None
        stride = slot(round(frame.time_s * 1e9)) // self._window.stride
        if self._last and self._last[0] == stride:
            return replace(self._last[1], skipped=True)
        value = value_of(self._run(frame.time_s), self._window)
        if self._window.output == "score":
            output = ScorerOutput(value, frame.time_s, raw=value)
        else:
            output = _output_of(value, frame.time_s, "make the bundle again with --output logits or --output score")
        self._last = stride, output
        return output

    def _run(self, time_s: float) -> Array:
        ages_s = time_s - np.array([kept_s for kept_s, _ in self._recent])
        nearest = np.abs(ages_s - self._ages_s[:, None]).argmin(axis=1)
        frames = stacked([self._recent[index][1] for index in nearest])
        (output,) = self._runner.run(frames.reshape(1, *frames.shape))
        self._stopwatch.lap("model")
        return output


class FrameScorer(Protocol):
    """A user's own scorer. It sees one unbroken run of frames: after a gap or a cut, a new one takes over."""

    def step(self, image: Array, time_s: float, /) -> float | None:
        """How likely a crash is, from 0 to 1, or None while it warms up.

        `image` is upright RGB, uint8 (height, width, 3), and is the scorer's to keep.
        """


def python_model(
    new_scorer: Callable[[], FrameScorer], camera: Camera, size: tuple[int, int], threshold: float
) -> tuple[Manifest, ScorerFactory]:
    if camera not in ("dashcam", "fixed"):
        raise ModelError(f'camera is {camera!r}, and should be "dashcam" or "fixed"')
    if len(size) != 2 or not all(isinstance(side, int) and side in SIDES for side in size):
        raise ModelError(f"size is {size!r}, and should be a width and a height from {SIDES[0]} to {SIDES[-1]}")
    if not callable(new_scorer) or not callable(getattr(new_scorer(), "step", None)):
        raise ModelError("give a class, or a function, that makes a new object with a method step(image, time_s)")
    manifest = Manifest(
        FORMAT_VERSION,
        name=getattr(new_scorer, "__name__", "the Python scorer"),
        scorer=PYTHON_SCORER,
        camera=camera,
        preprocessing=Preprocessing(*size, "rgb"),
        graphs={},
        calibration=calibration_at(threshold),
        provenance=Provenance(trained=True, made_by="Detector.from_scorer", data="unknown"),
    )
    return manifest, lambda options: _PythonScorer(new_scorer(), ResizeSpec(*size, "rgb"), options)


class _PythonScorer(Scorer):
    def __init__(self, scorer: FrameScorer, spec: ResizeSpec, options: StreamOptions) -> None:
        self._scorer = scorer
        self._spec = spec
        self._stopwatch = options.stopwatch

    def step(self, frame: Frame) -> ScorerOutput | None:
        image = np.asarray(frame.rendered(self._spec))
        self._stopwatch.lap("resize")
        value: object = self._scorer.step(image, frame.time_s)
        self._stopwatch.lap("model")
        if value is None:
            return None
        if not isinstance(value, Real):
            raise ModelError(f"the scorer's step gave a {type(value).__name__}: return a float, or None")
        return _output_of(float(value), frame.time_s, "scale what its step returns")


def _output_of(probability: float, time_s: float, remedy: str) -> ScorerOutput:
    if not -_ROUNDING < probability < 1 + _ROUNDING:
        raise ModelError(f"the model gave {probability:g}, which is no probability from 0 to 1: {remedy}")
    return ScorerOutput(strength_of(probability), time_s, raw=probability)

"""TTHF: scores a dashcam's frames by how well each pair of them matches descriptions of accidents."""

import math
from collections.abc import Iterable
from functools import partial, reduce
from itertools import accumulate

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.inference.backends import Runner
from edge_tad.inference.cuda.memory import Tensor
from edge_tad.inference.manifest import Manifest
from edge_tad.scorers.contract import Scorer, ScorerFactory, ScorerOutput, StreamOptions
from edge_tad.scorers.loading import Loader
from edge_tad.video.frames import Frame
from edge_tad.video.pictures import HEIGHT, WIDTH, ResizeSpec

_SMOOTHING = 0.3  # the newest score's share of the moving average
_FIRST_MEAN = 0.1  # the moving average starts from a calm score
_TINY = 1e-6  # keeps the log odds of 0 and 1 finite
_LAG_S = 0.3  # of the moving average, behind the scores
_ATTENDED = 0.5  # of the way from the least attended patch to the most


def load(loader: Loader) -> ScorerFactory:
    bundle = loader.bundle
    manifest = bundle.manifest
    side = manifest.preprocessing.width
    encoder = loader.graph("image_encoder")
    temporal = loader.graph("temporal")
    _, (_, fine, *_) = bundle.reference("temporal")
    if encoder.inputs[0].shape[1:] != (side, side, 3) or fine.shape[1] != len(manifest.prompts):
        raise bundle.error("its preprocessing and prompts do not describe its graphs")
    return partial(TthfScorer, manifest, encoder, temporal)


def strength_of(score: float) -> float:
    """The log odds. A threshold that was extrapolated on the score itself could lie past 1, and never be reached."""
    return math.log((score + _TINY) / (1 - score + _TINY))


def smoothed(last: float, score: float) -> float:
    """One step of an exponential moving average."""
    return last + _SMOOTHING * (score - last)


def strengths_of(scores: Iterable[float]) -> Array:
    """What the scorer makes of one unbroken run of TTHF's scores."""
    return np.array([strength_of(mean) for mean in accumulate(map(float, scores), smoothed, initial=_FIRST_MEAN)][1:])


def resize_spec(side: int) -> ResizeSpec:
    return ResizeSpec(side, side, "rgb", pillow=True)


class TthfScorer(Scorer):
    """It never goes back for a skipped frame, so that no frame costs more than one run of each graph."""

    def __init__(self, manifest: Manifest, encoder: Runner, temporal: Runner, options: StreamOptions) -> None:
        self._spec = resize_spec(manifest.preprocessing.width)
        self._prompts = manifest.prompts
        self._encoder = encoder
        self._temporal = temporal
        self._options = options
        self._last_image: Tensor | None = None
        self._last_features: list[Tensor] = []  # the encoder's outputs for it, unless it was skipped
        self._skipped_frames = 0
        self._last_score = self._mean = _FIRST_MEAN

    def step(self, frame: Frame) -> ScorerOutput | None:
        earlier_image = self._last_image
        image = self._keep(frame)
        features = self._encoded(frame)
        self._options.stopwatch.lap("image encoder")
        # The graph takes the mean of two frames' features, which barely differ. It is the change that needs both.
        earlier_features = features if self._skipped_frames else self._last_features
        self._last_features = features
        if earlier_image is None:
            return None
        outputs = self._temporal.run(earlier_image, *earlier_features, image, *features)
        self._options.stopwatch.lap("temporal branch")
        score, fine, attention = (output[0] for output in outputs)
        self._add(float(score))
        return ScorerOutput(
            strength=strength_of(self._mean),
            onset_s=frame.time_s - _LAG_S,
            box_xyxy=frame.in_picture(attended_box(attention)),
            label=self._prompts[fine[:-1].argmax()],
            raw=float(score),
            may_skip=strength_of(float(score)) < self._options.calm_below,
            heat=partial(np.reshape, attention - attention.min(), (math.isqrt(len(attention)), -1)),
        )

    def look_ahead(self, frame: Frame) -> None:
        self._encoded(frame)

    def skip(self, frame: Frame) -> None:
        self._keep(frame)
        self._skipped_frames += 1

    def _keep(self, frame: Frame) -> Tensor:
        self._last_image = self._image(frame)
        self._options.stopwatch.lap("resize")
        return self._last_image

    def _image(self, frame: Frame) -> Tensor:
        return frame.rendered(self._spec).reshape(1, self._spec.height, self._spec.width, 3)

    def _encoded(self, frame: Frame) -> list[Tensor]:
        return frame.once(self._encoder, lambda frame: self._encoder.run_in_place(self._image(frame)))

    def _add(self, score: float) -> None:
        """The scores of skipped frames are taken to lie on a line between their neighbours'."""
        scores = np.linspace(self._last_score, score, self._skipped_frames + 2)[1:]
        self._mean = reduce(smoothed, scores.tolist(), self._mean)
        self._last_score = score
        self._skipped_frames = 0


def attended_box(attention: Array) -> Array:
    """Around the most attended patch and the well attended ones that adjoin it, in canvas pixels."""
    grid = attention.reshape(math.isqrt(len(attention)), -1)
    attended = (grid >= grid.min() + _ATTENDED * np.ptp(grid)).astype(np.uint8)
    _, regions, extents, _ = cv2.connectedComponentsWithStats(attended)
    left, top, width, height = extents[regions.flat[grid.argmax()], :4]
    return np.array([left, top, left + width, top + height]) * [WIDTH, HEIGHT, WIDTH, HEIGHT] / len(grid)

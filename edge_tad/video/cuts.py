"""Notices when the view or its lighting changes from one frame to the next, within a file or between two."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.video.clock import PERIOD_NS

TimedGray = tuple[int, Array]  # nanoseconds, and the grey canvas

LEAST_CONTRAST = 12  # grey levels, under which a picture is dark or blank; an unlit road in headlights has 80
_THUMBNAIL_SIZE = (48, 32)
# The least change of view (one minus the correlation of two frames' detail) and of light (grey levels) in a cut.
# On a vehicle a jolt changes the view and a crash swings the exposure, and neither must end the frame history.
_LEAST = {"fixed": (0.3, 18), "dashcam": (0.5, np.inf)}
_ABRUPT = 2.0  # times the change between the frames before it, and between those after it
_CALM_FRAMES = 5
_KNOCKED_RESIDUAL = 0.3  # optical flow leaves less of a dashcam that a crash has knocked aside, and more of a cut

_SEAM_SIZE = (96, 64)
_SEAM_PIXELS = np.dstack(np.meshgrid(*map(np.arange, _SEAM_SIZE))).astype(np.float32)
_SEAM_STEPS = 3  # on each side, so that a repeated frame does not make the next one look abrupt
_NOISE_RESIDUAL = 0.03  # between two encodings of one picture
_SHAKEN_RESIDUAL = 0.1  # from here on, optical flow fails on some steps and not on others
_VIOLENT_RESIDUAL = 0.4
_SUDDEN_CALM = 5.0  # times the change that follows
_NOISE_LEVELS = 4
_SAME_PICTURE_DIFFERENCE = 0.5
_ABRUPT_DIFFERENCE = 1.7
_UNRELATED_RESIDUAL = 0.6  # two other roads give about 0.8
_LONGEST_OVERLAP_NS = 3_500_000_000  # some dashcams begin each file with the last seconds of the one before


class Cut(Enum):
    NONE = auto()
    SUSPECTED = auto()  # the next frame decides
    VIEW = auto()
    LIGHT = auto()


@dataclass(frozen=True)
class Thumbnail:
    brightness: float
    contrast: float  # grey levels from the darkest part to the brightest
    detail: Array  # unit length

    @classmethod
    def of(cls, gray: Array) -> "Thumbnail":
        small = cv2.resize(gray, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        return cls(float(small.mean()), float(np.ptp(small)), _unit_detail(small, 7))


class CutDetector:
    """A cut is one large change with calm on both sides. A crash shakes the picture for longer than one frame."""

    def __init__(self, camera: str) -> None:
        self._least = np.array(_LEAST[camera])
        self._may_be_knocked = camera == "dashcam"
        self._last: Thumbnail | None = None
        self._grays: deque[Array] = deque(maxlen=3)
        self._changes: deque[Array] = deque(maxlen=_CALM_FRAMES)
        self._suspected = np.zeros(2, bool)

    def see(self, gray: Array, thumbnail: Thumbnail) -> Cut:
        self._grays.append(gray)
        last, self._last = self._last, thumbnail
        if last is None:
            return Cut.NONE
        change = np.array([1 - thumbnail.detail @ last.detail, abs(thumbnail.brightness - last.brightness)])
        before = list(self._changes) or [np.full(2, np.inf)]
        self._changes.append(change)
        view, light = self._suspected & (before[-1] > _ABRUPT * change)
        self._suspected = (change > self._least) & (change > _ABRUPT * np.max(before, axis=0))
        if view and self._may_be_knocked:
            view = _flow_residual(_shrunk(self._grays[0]), _shrunk(self._grays[1])) > _KNOCKED_RESIDUAL
        if view or light:
            return Cut.VIEW if view else Cut.LIGHT
        return Cut.SUSPECTED if self._suspected.any() else Cut.NONE


def carries_on_from(earlier: Sequence[TimedGray], opening: Iterator[TimedGray]) -> int | None:
    """Where the first picture of a new file falls among `earlier`, in nanoseconds before the last of them.

    It is 0 if the file simply follows, more if it repeats the last seconds, and None at a cut. A new file is far
    likelier to be a cut than any other frame is, so this looks harder than `CutDetector`, and at both sides.
    `earlier` is the last samples and then the very last picture. `opening` is every picture, and is read as needed.
    """
    before = [(time_ns, _shrunk(gray)) for time_ns, gray in earlier]
    following = ((time_ns, _shrunk(gray)) for time_ns, gray in opening)
    after = _read_until(following, _SEAM_STEPS * PERIOD_NS)
    if not after or min(np.ptp(before[-1][1]), np.ptp(after[0][1])) < LEAST_CONTRAST:
        return None
    seam = _Change.between(before[-1][1], after[0][1])
    usual = _usual_change(before[::-1]), _usual_change(after)
    return _overlap_ns(before, after, following) or (None if _is_cut(seam, *usual) else 0)


def _overlap_ns(before: list[TimedGray], after: list[TimedGray], following: Iterator[TimedGray]) -> int | None:
    """The new file must begin with an earlier picture, and then come to the last one as much later."""
    distances = [cv2.norm(image, after[0][1], cv2.NORM_L1) for _, image in before]
    start = int(np.argmin(distances))
    repeated_ns = before[-1][0] - before[start][0]
    # A file that begins as the last one did is a copy of it.
    if start == 0 or repeated_ns > _LONGEST_OVERLAP_NS or _ABRUPT * distances[start] >= distances[-1]:
        return None
    pictures = after + _read_until(following, repeated_ns + PERIOD_NS)
    near = [each for each in pictures if abs(each[0] - repeated_ns) <= PERIOD_NS]
    if not near:
        return None
    time_ns, twin = min(near, key=lambda each: cv2.norm(each[1], before[-1][1], cv2.NORM_L1))
    return time_ns if _Change.between(before[-1][1], twin).difference < _SAME_PICTURE_DIFFERENCE else None


def _shrunk(gray: Array) -> Array:
    return cv2.resize(gray, _SEAM_SIZE, interpolation=cv2.INTER_AREA)


def _read_until(images: Iterator[TimedGray], time_ns: int) -> list[TimedGray]:
    read = []
    for each in images:
        read.append(each)
        if each[0] >= time_ns:
            break
    return read


@dataclass(frozen=True)
class _Change:
    residual: float  # that optical flow does not explain
    difference: float  # root mean square, in grey levels above the noise

    @classmethod
    def between(cls, first: Array, second: Array) -> "_Change":
        above_noise = np.maximum(cv2.absdiff(first, second).astype(np.float32) - _NOISE_LEVELS, 0)
        return cls(_flow_residual(first, second), float(np.sqrt(np.mean(above_noise**2))))


def _usual_change(images: Sequence[TimedGray]) -> _Change | None:
    """The largest over the first few steps of about a tenth of a second, if there is any step."""
    steps = list(images[:1])
    for each in images[1:]:
        if len(steps) <= _SEAM_STEPS and (abs(each[0] - steps[-1][0]) >= 0.9 * PERIOD_NS or each is images[-1]):
            steps.append(each)
    changes = [_Change.between(first[1], second[1]) for first, second in pairwise(steps)]
    if not changes:
        return None
    return _Change(max(each.residual for each in changes), max(each.difference for each in changes))


def _is_cut(seam: _Change, before: _Change | None, after: _Change | None) -> bool:
    """A crash changes the picture as much as a cut does, but it dies away over several frames."""
    before = before or after or _Change(_NOISE_RESIDUAL, np.inf)
    after = after or before
    usual = max(before.residual, after.residual)
    if seam.residual > max(_VIOLENT_RESIDUAL, _SUDDEN_CALM * after.residual):
        return True
    if seam.residual > max(_UNRELATED_RESIDUAL, _ABRUPT * before.residual):
        return True
    if seam.residual > _ABRUPT * usual + _NOISE_RESIDUAL:
        return usual < _SHAKEN_RESIDUAL or seam.residual > _VIOLENT_RESIDUAL
    # The same fixed camera at another time differs only in its traffic.
    traffic_jumps = seam.difference > _ABRUPT_DIFFERENCE * (max(before.difference, after.difference) + 0.5)
    return traffic_jumps and seam.residual > usual + _NOISE_RESIDUAL / 2


def _flow_residual(first: Array, second: Array) -> float:
    """One minus the correlation of two pictures' detail, after optical flow has moved one onto the other."""
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    solver.setFinestScale(0)
    sources = solver.calc(second, first, None) + _SEAM_PIXELS  # type: ignore[call-overload]
    moved = cv2.remap(first, sources, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    return 1 - float(_unit_detail(moved, 9) @ _unit_detail(second, 9))


def _unit_detail(image: Array, blur: int) -> Array:
    floats = image.astype(np.float32)
    detail = (floats - cv2.blur(floats, (blur, blur))).ravel()
    return detail / (np.linalg.norm(detail) + 1e-6)

"""Measures the camera's own motion: dense optical flow for a dashcam, and a fixed camera's shake."""

from dataclasses import dataclass

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.video.clock import PERIOD_S
from edge_tad.video.pictures import HEIGHT, WIDTH

SIZE = (WIDTH // 2, HEIGHT // 2)  # all lengths here are in its pixels
CELLS = (24, 16)

_PIXELS = np.dstack(np.meshgrid(np.arange(SIZE[0]), np.arange(SIZE[1]))).astype(np.float32)
X, Y = (axis.ravel() for axis in np.meshgrid(np.linspace(-1, 1, CELLS[0]), np.linspace(-0.6, 0.6, CELLS[1])))
_ONE = np.ones_like(X)
_NIL = np.zeros_like(X)
# The flow of a unit of pan, tilt, roll and zoom, in each cell: (4, 2, cells).
_CAMERA = np.array([[_ONE, _NIL], [_NIL, _ONE], [-Y, X], [X, Y]])
_CAMERA_PRODUCTS = np.einsum("iac,jac->ijc", _CAMERA, _CAMERA)
_TEXTURED = 4.0  # mean detail, in grey levels, at which a cell's flow is half trusted


@dataclass(frozen=True)
class Motion:
    flow: Array  # (2, cells), per tenth of a second
    trust: Array  # (cells,), 0..1
    detail: Array  # (cells,), in grey levels
    change: Array  # (cells,): how much the detail changed, where it stands
    unexplained: Array  # (cells,): the same, after following the flow
    intrusion: Array  # (cells,): the change of brightness that the flow does not explain
    camera: Array  # the pan, tilt, roll and zoom that fit most of the flow
    stray: Array  # (cells,): the size of the flow that they leave
    dense: Array  # (height, width, 2): the flow of each pixel, per tenth of a second

    @property
    def shift(self) -> Array:
        """How far the camera's pan and tilt moved the picture, in canvas pixels."""
        return 2 * self.camera[:2]

    @property
    def growth(self) -> float:
        """The share by which the whole view grows in a second, as the vehicle advances."""
        return float(self.camera[3]) / (SIZE[0] / 2) / PERIOD_S

    def inside(self, boxes_xyxy: Array) -> tuple[Array, Array]:
        """The mean flow (n, 2) in each box on the canvas, in its pixels, and the rate (n,) at which the box grows."""
        sums = cv2.integral(self.dense, sdepth=cv2.CV_32F)
        middles = (boxes_xyxy[:, :2] + boxes_xyxy[:, 2:]) / 4
        reach = np.maximum((boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]) * 0.2, 1)  # a box's rim is mostly background
        middle = np.clip(np.round(middles), 1, np.subtract(SIZE, 1)).astype(int)
        low = np.clip(np.round(middles - reach), 0, middle - 1).astype(int)
        high = np.clip(np.round(middles + reach), middle + 1, SIZE).astype(int)
        # The left, right, upper and lower half of each box.
        left = np.stack([low[:, 0], middle[:, 0], low[:, 0], low[:, 0]])
        right = np.stack([middle[:, 0], high[:, 0], high[:, 0], high[:, 0]])
        top = np.stack([low[:, 1], low[:, 1], low[:, 1], middle[:, 1]])
        bottom = np.stack([high[:, 1], high[:, 1], middle[:, 1], high[:, 1]])
        totals = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        means = totals / ((right - left) * (bottom - top))[..., None]
        spread = means[1, :, 0] - means[0, :, 0] + means[3, :, 1] - means[2, :, 1]
        return means[0] + means[1], spread / ((high - low).sum(axis=1) / 2)


class FlowEstimator:
    def __init__(self) -> None:
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(1)
        self._last: tuple[Array, Array] | None = None
        self._alive = np.zeros(X.size)

    def step(self, gray: Array, tenths: float) -> Motion | None:
        small = cv2.resize(gray, SIZE, interpolation=cv2.INTER_AREA)
        small = cv2.GaussianBlur(small, (3, 3), 0)  # so that a sharp camera and a blurry one look alike
        mean, spread = (float(value[0, 0]) for value in cv2.meanStdDev(small))
        gain = 50 / max(spread, 20)  # exposure drops out, without making much of a dark picture's noise
        small = cv2.addWeighted(small, gain, small, 0, 120 - gain * mean)
        detail = cv2.subtract(small, cv2.blur(small, (7, 7)), dtype=cv2.CV_32F)
        last, self._last = self._last, (small, detail)
        if last is None:
            return None
        back = self._flow.calc(small, last[0], None)  # type: ignore[call-overload]
        sources = back + _PIXELS
        moved, followed = (
            cv2.remap(then, sources, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE) for then in last
        )
        strength = _cells(np.abs(detail))
        change = _cells(cv2.absdiff(detail, last[1]))
        # The bonnet and the time stamp never change, and would tell that the camera stands still.
        self._alive += 0.2 * (change / (strength + 1) - self._alive)
        median = np.sort(self._alive)[X.size // 2 - 1 : X.size // 2 + 1].sum() / 2  # a tenth of np.median's time
        alive = (self._alive / (median + 1e-3)).clip(0.05, 1)
        trust = alive * strength / (strength + _TEXTURED) + 1e-3
        flow = -cv2.resize(back, CELLS, interpolation=cv2.INTER_AREA).reshape(-1, 2).T / tenths
        unexplained = _cells(cv2.absdiff(detail, followed))
        intrusion = _cells(cv2.absdiff(small, moved))
        camera, stray = camera_part(flow, trust / trust.sum())
        return Motion(
            flow, trust, strength, change, unexplained, intrusion, camera, stray, back * np.float32(-1 / tenths)
        )


def camera_part(flow: Array, trust: Array) -> tuple[Array, Array]:
    """Pan, tilt, roll and zoom that fit most of `flow`, and the size of what they leave in each cell."""
    weights = trust
    along = _CAMERA[:, 0] * flow[0] + _CAMERA[:, 1] * flow[1]
    for _ in range(3):
        camera = cv2.solve(_CAMERA_PRODUCTS @ weights, along @ weights[:, None])[1].ravel()
        across, down = flow - (camera @ _CAMERA.reshape(4, -1)).reshape(2, -1)
        rest = np.sqrt(across * across + down * down)
        weights = trust / (1 + (rest / (rest @ weights / weights.sum() + 0.02)) ** 2)
    return camera, rest


def _cells(image: Array) -> Array:
    return cv2.resize(image, CELLS, interpolation=cv2.INTER_AREA).ravel()


_CORNERS = 24
_FEWEST_CORNERS = 6
_REFRESH_FRAMES = 30
_NOISE = 0.1  # pixels
_AGREEMENT = 0.3  # pixels between the steps of two corners that move as one
_AGREEMENT_SHARE = 0.1  # of a step, as the camera rolls too


class ShakeEstimator:
    def __init__(self) -> None:
        self._last: Array | None = None
        self._corners: Array | None = None
        self._frames = 0

    def step(self, gray: Array, boxes_xyxy: Array) -> Array:
        """The shift in pixels, from corners that lie on no road user."""
        last, self._last = self._last, gray
        shift = np.zeros(2, np.float32)
        if last is None:
            return shift
        if self._frames % _REFRESH_FRAMES == 0:
            self._corners = _background_corners(last, boxes_xyxy)
        self._frames += 1
        if self._corners is not None and len(self._corners) >= _FEWEST_CORNERS:
            moved, found, _ = cv2.calcOpticalFlowPyrLK(last, gray, self._corners, None, winSize=(11, 11), maxLevel=2)
            shift = _agreed_step((moved - self._corners)[found == 1])
        return shift


def _agreed_step(steps: Array) -> Array:
    """The step that most corners share. It is 0 if many stand still, or if they scatter, as on dense traffic."""
    if len(steps) >= _FEWEST_CORNERS:
        lengths = np.abs(steps).max(axis=1)
        agreeing = np.abs(steps[:, None] - steps).max(axis=2) < _AGREEMENT + _AGREEMENT_SHARE * lengths[:, None]
        most = agreeing[agreeing.sum(axis=1).argmax()]
        if most.sum() >= max(_FEWEST_CORNERS - 1, len(steps) / 3) and (lengths < _NOISE).sum() < most.sum() / 2:
            return steps[most].mean(axis=0)
    return np.zeros(2, np.float32)


def _background_corners(gray: Array, boxes_xyxy: Array) -> Array | None:
    half = cv2.pyrDown(gray)
    free = np.zeros_like(half)
    free[12:-12, 4:-4] = 1  # captions at the top and the bottom do not shake
    for left, top, right, bottom in np.maximum(boxes_xyxy / 2 + [-2, -2, 3, 3], 0).astype(int):
        free[top:bottom, left:right] = 0
    corners = cv2.goodFeaturesToTrack(half, _CORNERS, 0.01, 14, mask=free)
    return None if corners is None else corners * 2

"""Measures how far wind has pushed a fixed camera's picture since the last frame."""

import cv2
import numpy as np

from edge_tad.arrays import Array

_CORNERS, _FEWEST_CORNERS = 24, 6
_REFRESH_FRAMES = 30
_NOISE = 0.15  # pixels


class Shake:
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
            steps = np.sort((moved - self._corners)[found == 1], axis=0)
            if len(steps) >= _FEWEST_CORNERS and np.abs(steps[len(steps) // 2]).max() > _NOISE:
                shift = steps[len(steps) // 2]
        return shift


def _background_corners(gray: Array, boxes_xyxy: Array) -> Array | None:
    half = cv2.pyrDown(gray)
    free = np.zeros_like(half)
    free[12:-12, 4:-4] = 1  # captions at the top and the bottom do not shake
    for left, top, right, bottom in np.maximum(boxes_xyxy / 2 + [-2, -2, 3, 3], 0).astype(int):
        free[top:bottom, left:right] = 0
    corners = cv2.goodFeaturesToTrack(half, _CORNERS, 0.01, 14, mask=free)
    return None if corners is None else corners * 2

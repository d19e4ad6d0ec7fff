"""Tells a camera on a pole from one on a vehicle, by whether the background stays put."""

from itertools import pairwise

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.video.frame import HEIGHT, WIDTH, Framer
from edge_tad.video.lookout import LEAST_CONTRAST
from edge_tad.video.recording import Recording

_GLIMPSES, _APART_S = 9, 1.5
_AHEAD = np.pad(np.ones((HEIGHT - 101, WIDTH - 16), np.uint8), ((30, 71), (8, 8)))  # no captions and no bonnet
_CORNERS, _FEWEST_CORNERS = 120, 8
_SWAY, _TOGETHER = 12, 1.0  # pixels that wind or a hand may shift the view, and by which corners may then differ
_STILL_SHARE = 0.27  # of the corners; even dense traffic under a pole leaves more of them in place
_DRIVING_SHARE = 0.25  # of the glimpses: a vehicle may wait at lights for most of a file, and a view may be cut once


def guess_camera(recording: Recording) -> str:
    """A dashcam that stands still throughout counts as fixed."""
    framer = Framer()
    grays = (framer.frame(picture, 0).gray for picture in recording.glimpses(_GLIMPSES, _APART_S))
    shares = [share for first, last in pairwise(grays) if (share := _still_share(first, last)) is not None]
    return "dashcam" if shares and np.quantile(shares, _DRIVING_SHARE) < _STILL_SHARE else "fixed"


def _still_share(first: Array, last: Array) -> float | None:
    """The largest share of corners that kept their places together. None when there is too little to see."""
    corners = cv2.goodFeaturesToTrack(first, _CORNERS, 0.005, 12, mask=_AHEAD)
    if corners is None or len(corners) < _FEWEST_CORNERS or np.ptp(last) < LEAST_CONTRAST:
        return None
    moved, found, _ = cv2.calcOpticalFlowPyrLK(first, last, corners, corners.copy(), winSize=(15, 15), maxLevel=2)
    steps = (moved - corners)[found == 1]
    steps = steps[np.hypot(*steps.T) < _SWAY]
    return (np.linalg.norm(steps[:, None] - steps, axis=2) < _TOGETHER).sum(axis=1).max(initial=0) / len(corners)

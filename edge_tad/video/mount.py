"""Tells a camera on a pole from one on a vehicle, by whether the background stays put."""

from itertools import pairwise

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.video.frame import HEIGHT, WIDTH, Framer
from edge_tad.video.picture import Picture
from edge_tad.video.recording import Recording

_GLIMPSES, _APART_S = 9, 1.5
_SIZE, _CELLS = (WIDTH // 2, HEIGHT // 2), (23, 15)
_AHEAD = np.s_[2:10, 1:-1]  # the cells that hold no caption and no bonnet
_WIND = 4  # pixels of _SIZE by which a pole may sway
_TEXTURED, _FEWEST_CELLS = 6.0, 10  # variance of a cell's detail, in squared grey levels
_ALIKE = 0.9  # correlation
# A vehicle has moved when this few cells stayed, or this few of those that stayed while it stood.
# Even dense traffic under a pole leaves more.
_STILL_SHARE, _OF_THE_STILLEST = 0.16, 0.35
_DRIVING_SHARE = 0.25  # of the glimpses: a vehicle may wait at lights for most of a file, and a view may be cut once


def guess_camera(recording: Recording) -> str:
    """A dashcam that stands still throughout counts as fixed, which suits it."""
    framer, shares = Framer(), []
    for first, last in pairwise(_detail(framer, picture) for picture in recording.glimpses(_GLIMPSES, _APART_S)):
        if (share := _still_share(first, last)) is not None:
            shares.append(share)
    moved = np.less(shares, max(_STILL_SHARE, _OF_THE_STILLEST * max(shares, default=0)))
    return "dashcam" if shares and moved.mean() >= _DRIVING_SHARE else "fixed"


def _detail(framer: Framer, picture: Picture) -> Array:
    small = cv2.resize(framer.frame(picture, 0).gray, _SIZE, interpolation=cv2.INTER_AREA).astype(np.float32)
    detail: Array = cv2.GaussianBlur(small, (3, 3), 0) - cv2.blur(small, (7, 7))
    return detail


def _still_share(first: Array, last: Array) -> float | None:
    """The share of the textured cells that look the same in both pictures. None when there is too little to see."""
    inner = last[_WIND:-_WIND, _WIND:-_WIND]
    left, top = cv2.minMaxLoc(cv2.matchTemplate(first, inner, cv2.TM_CCORR))[3]
    before = first[top : top + inner.shape[0], left : left + inner.shape[1]]
    shared, then, now = (
        cv2.resize(product, _CELLS, interpolation=cv2.INTER_AREA)[_AHEAD]
        for product in (before * inner, before**2, inner**2)
    )
    textured = np.minimum(then, now) > _TEXTURED
    if np.count_nonzero(textured) < _FEWEST_CELLS:
        return None
    return float(np.mean(shared[textured] > _ALIKE * np.sqrt(then * now)[textured]))

"""Measures for how long nothing in the picture has moved."""

import cv2

from edge_tad.arrays import Array

_CELL = 4  # pixels: half of the smallest road user that is followed
_CHANGE = 6  # grey levels in a cell; compression and a sensor's noise stay under it


class Rest:
    def __init__(self) -> None:
        self._anchor: tuple[Array, float] | None = None

    def see(self, gray: Array, time_s: float) -> float:
        """Against the first frame of the rest and not the last one, so that no motion is too slow to notice."""
        if self._anchor:
            change = cv2.absdiff(gray, self._anchor[0])
            if cv2.resize(change, None, fx=1 / _CELL, fy=1 / _CELL, interpolation=cv2.INTER_AREA).max() <= _CHANGE:
                return time_s - self._anchor[1]
        self._anchor = gray, time_s
        return 0.0

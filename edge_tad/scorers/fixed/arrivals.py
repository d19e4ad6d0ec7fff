"""Tells a vehicle that has just come to rest from a track that slipped onto a parked one or onto the road."""

from collections import deque

import numpy as np

from edge_tad.arrays import Array
from edge_tad.scorers.fixed.predictor import unlikeness

_KEPT_EVERY, _KEPT = 8, 6  # frames apart, and how many: the oldest is 4 to 5 s old
_TOO_RECENT = 2  # the vehicle may already be in the newest ones


class Arrivals:
    def __init__(self) -> None:
        self._frames = 0
        self._kept: deque[tuple[Array, Array]] = deque(maxlen=_KEPT)

    def record(self, levels: Array, offset: Array) -> None:
        """`offset` is how far wind has pushed the picture so far."""
        if self._frames % _KEPT_EVERY == 0:
            self._kept.append((levels, offset))
        self._frames += 1

    def novelty(self, levels: Array, offset: Array, boxes_xyxy: Array) -> Array:
        """Near 0 where a box showed the same thing at some time a few seconds ago, and 1 or more where it did not."""
        earlier = list(self._kept)[: max(1, len(self._kept) - _TOO_RECENT - 1)]
        least: Array = unlikeness(levels, boxes_xyxy, [(then, was - offset) for then, was in earlier]).min(axis=0)
        return np.minimum(least, 2)

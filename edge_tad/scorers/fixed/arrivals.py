"""Tells a vehicle that has just come to rest from a track that slipped onto a parked one or onto the road."""

from collections import deque

from edge_tad.arrays import Array
from edge_tad.scorers.fixed.predictor import unlikeness

_KEPT_EVERY, _KEPT = 8, 6  # frames apart, and how many: the oldest is 4 to 5 s old
_TOO_RECENT = 3  # the vehicle may already be in the newest ones
_MOMENT = 5  # frames


class Arrivals:
    def __init__(self) -> None:
        self._frames = 0
        self._kept: deque[tuple[Array, Array]] = deque(maxlen=_KEPT)
        self._latest: deque[tuple[Array, Array]] = deque(maxlen=_MOMENT)

    def record(self, levels: Array, offset: Array) -> None:
        """`offset` is how far wind has pushed the picture so far."""
        if self._frames % _KEPT_EVERY == 0:
            self._kept.append((levels, offset))
        self._latest.append((levels, offset))
        self._frames += 1

    def changes(self, levels: Array, offset: Array, boxes_xyxy: Array) -> tuple[Array, Array]:
        """How unlike each box is to all that it showed a few seconds ago, and to what it showed a moment ago.

        Each is near 0 for the same look, and 1 or more for another.
        """
        earlier = list(self._kept)[: max(1, len(self._kept) - _TOO_RECENT)]
        found = unlikeness(levels, boxes_xyxy, [(then, was - offset) for then, was in (*earlier, self._latest[0])])
        return found[:-1].min(axis=0), found[-1]

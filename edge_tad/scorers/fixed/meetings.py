"""Remembers where road users moved fast and where they met, since a track seldom survives a collision whole."""

from collections import deque

import numpy as np

from edge_tad.arrays import Array
from edge_tad.road_users.boxes import centres, sizes
from edge_tad.scorers.fixed.tracker import INSIDE

_MEMORY_FRAMES = 30
_LEAST_SPEED = 0.4  # sizes a second
TRACES = ("speed", "closing", "crossing", "absorbed", "exchanged")


class Meetings:
    def __init__(self) -> None:
        self._traces: deque[Array] = deque(maxlen=_MEMORY_FRAMES)

    def record(self, tracks: Array, velocities: Array, time_s: float) -> None:
        """Of trusted tracks. `velocities` is (n, frames, 2), smoothed and newest first."""
        boxes, now = tracks["box"], velocities[:, 0]
        before = np.where(tracks["age"][:, None] >= 9, velocities[:, 5], now)
        speed = np.hypot(*now.T)
        moving = np.flatnonzero(np.maximum(speed, np.hypot(*before.T)) > _LEAST_SPEED)
        size, centre, sides = sizes(boxes), centres(boxes), boxes[:, 2:] - boxes[:, :2]
        # Rows are the moving vehicles, columns all of them.
        apart = centre - centre[moving, None]
        gap = (np.abs(apart) / (sides + sides[moving, None]) * 2).max(axis=2)  # 1 when the boxes just touch
        alike = np.abs(np.log(size / size[moving, None]))  # unlike sizes are at unlike distances
        touch = np.clip((1.2 - gap) / 0.3, 0, 1) * np.clip(2 - alike / 0.5, 0, 1)
        touch[np.arange(len(moving)), moving] = 0
        relative = np.linalg.norm(before[moving, None] - before, axis=2)
        towards = ((before[moving, None] - before) * apart).sum(axis=2) / (np.linalg.norm(apart, axis=2) + 1)
        crossing = np.sqrt(np.abs(before[moving, :1] * before[:, 1] - before[moving, 1:] * before[:, 0]))
        absorbed = relative - np.linalg.norm(now[moving, None] - now, axis=2)
        change = now - before
        exchanged = np.sqrt(np.maximum(-change[moving] @ change.T, 0))  # what one loses, the other gains
        met = (np.stack([towards, crossing, absorbed, exchanged], axis=2) * touch[..., None]).max(axis=1, initial=0)
        place = np.column_stack([centre, size, np.full(len(size), time_s), speed * (tracks["past"][:, 0, INSIDE] > 1)])
        self._traces.append(np.hstack([place[moving], met]))

    def near(self, boxes_xyxy: Array) -> tuple[Array, Array]:
        """For each box, the strongest of each of TRACES that was left near it, and when each was left."""
        traces = np.concatenate([*self._traces, np.array([[0, 0, 1, 0, *[0] * len(TRACES)]])])
        size, centre = sizes(boxes_xyxy)[:, None], centres(boxes_xyxy)
        distance = np.hypot(centre[:, :1] - traces[:, 0], centre[:, 1:] - traces[:, 1]) / size
        weight = np.clip(2.2 - distance, 0, 1) * np.clip(2 - np.abs(np.log(traces[:, 2] / size)) / 0.5, 0, 1)
        felt = weight[:, None] * traces[:, 4:].T
        return felt.max(axis=2), traces[felt.argmax(axis=2), 3]

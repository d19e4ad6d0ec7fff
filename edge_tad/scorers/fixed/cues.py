"""The signs that a vehicle has just crashed, for each vehicle that may have."""

from dataclasses import dataclass

import numpy as np

from edge_tad.arrays import Array
from edge_tad.road_users.boxes import Finder, centres, sizes
from edge_tad.road_users.traffic import Traffic
from edge_tad.scorers.fixed.arrivals import Arrivals
from edge_tad.scorers.fixed.meetings import Meetings
from edge_tad.scorers.fixed.predictor import blur_levels
from edge_tad.scorers.fixed.shake import Shake
from edge_tad.scorers.fixed.tracker import HISTORY, INSIDE, MISMATCH, PSNR, SEEN, SHAPE, Tracker, trusted
from edge_tad.stopwatch import Stopwatch
from edge_tad.video.frame import Frame

# Each cue with the floor under which it is noise and the ceiling past which more says nothing more.
# Speeds are in the vehicle's own sizes a second: a car's size is about 3 m.
RANGES = {
    "speed_now": (0.15, 2.0),
    "speed_before": (0.3, 3.0),
    "share_of_speed": (0.05, 1.0),
    "braking": (0.3, 2.5),
    "swerve": (0.2, 1.5),
    "turning": (0.05, 1.0),
    "reshaping": (0.1, 0.6),
    "deforming": (0.05, 0.4),
    "psnr_drop": (3.0, 15.0),
    "seen_now": (0.1, 0.5),
    "mismatch_now": (0.03, 0.5),
    "novelty": (0.1, 1.0),
    "inside": (1.0, 8.0),
    "size": (10.0, 30.0),
    "speed_nearby": (0.3, 3.0),
    "closing": (0.3, 2.5),
    "crossing": (0.3, 2.0),
    "absorbed": (0.3, 2.0),
    "exchanged": (0.2, 1.5),
    "crowding": (1.0, 6.0),
    "restless": (0.05, 0.8),
}
AGAINST = (
    "speed_now",
    "share_of_speed",
    "mismatch_now",
    "crowding",
    "restless",
)  # more of these makes a crash less likely
_FLOORS, _CEILINGS = np.array(list(RANGES.values())).T
_WINDOW = 4  # frames that a velocity is averaged over
_LAG = 6  # frames between the two velocities of a change
_LEAST_SPEED, _LEAST_AGE = 0.5, 5
_WARM_UP_FRAMES = 8


@dataclass(frozen=True)
class Suspects:
    ids: Array  # (n,)
    cues: Array  # float32 (n, len(RANGES)), each 0..1
    boxes_xyxy: Array
    onsets_s: Array  # (n,)


_NONE = Suspects(np.zeros(0, int), np.zeros((0, len(RANGES)), np.float32), np.zeros((0, 4)), np.zeros(0))


class FixedCues:
    def __init__(self, finder: Finder, stopwatch: Stopwatch) -> None:
        self._finder, self._stopwatch = finder, stopwatch
        self._shake, self._tracker, self._meetings, self._arrivals = Shake(), Tracker(), Meetings(), Arrivals()
        self._offset, self._frames = np.zeros(2), 0
        self.traffic: Traffic | None = None  # at the last frame

    def step(self, frame: Frame) -> Suspects | None:
        """None until a track can be old enough to judge."""
        self._frames += 1
        found = self._finder.find(frame)
        self._stopwatch.lap("road users")
        levels, shake = blur_levels(frame.gray), self._shake.step(frame.gray, found.boxes_xyxy)
        self._offset = self._offset + shake
        tracks = self._tracker.step(levels, frame.step_s, shake, found)
        self._stopwatch.lap("predict and track")
        suspects = self._suspects(tracks, levels, frame.time_s)
        self._stopwatch.lap("cues")
        return suspects if self._frames > _WARM_UP_FRAMES else None

    def _suspects(self, tracks: Array, levels: Array, time_s: float) -> Suspects:
        velocities = _smoothed(tracks["past"][:, :, :2])
        sure = tracks[known := trusted(tracks)]
        self.traffic = Traffic(sure["id"], sure["box"], velocities[known, 0], levels, self._offset)
        self._meetings.record(sure, velocities[known], time_s)
        self._arrivals.record(levels, self._offset)
        speeds = np.hypot(velocities[..., 0], velocities[..., 1])
        slow = (tracks["age"] >= _LEAST_AGE) & (tracks["personhood"] < 0.5)
        slow &= speeds[:, 0] < np.maximum(_LEAST_SPEED, 0.5 * speeds.max(axis=1))
        if not slow.any():
            return _NONE
        nearby, left_s = self._meetings.near(tracks["box"][slow])
        stirred = nearby[:, 0] > _LEAST_SPEED
        chosen = np.flatnonzero(slow)[stirred]
        if not len(chosen):
            return _NONE
        crowding = _crowding(tracks["box"], speeds[:, 0], chosen)
        tracks, nearby, left_s = tracks[chosen], nearby[stirred], left_s[stirred]
        novelty, restless = self._arrivals.changes(levels, self._offset, tracks["box"])
        cues = np.column_stack(
            [
                *_own_cues(tracks, velocities[chosen], speeds[chosen]),
                novelty,
                tracks["past"][:, 0, INSIDE],
                sizes(tracks["box"]),
                nearby,
                crowding,
                restless,
            ]
        )
        scaled = np.log(np.clip(cues, _FLOORS, _CEILINGS) / _FLOORS) / np.log(_CEILINGS / _FLOORS)
        onsets_s = np.where(nearby[:, 1] > _LEAST_SPEED, left_s[:, 1], left_s[:, 0])
        return Suspects(tracks["id"], scaled.astype(np.float32), tracks["box"], onsets_s)


def _window_means(values: Array) -> Array:
    """Over each _WINDOW frames along axis 1."""
    count = values.shape[1] - _WINDOW + 1
    total: Array = np.add.reduce([values[:, start : start + count] for start in range(_WINDOW)])
    return total / _WINDOW


def _smoothed(steps: Array) -> Array:
    """A median of three, which removes a single wrong match, then a mean."""
    newer, middle, older = steps[:, :-2], steps[:, 1:-1], steps[:, 2:]
    return _window_means(np.clip(middle, np.minimum(newer, older), np.maximum(newer, older)))


def _crowding(boxes_xyxy: Array, speeds: Array, chosen: Array) -> Array:
    """How many others drive by each chosen track. Among many, tracks get mixed up and boxes meet by chance."""
    driving = np.clip(speeds / _LEAST_SPEED - 0.5, 0, 1) * (np.arange(len(speeds)) != chosen[:, None])
    own = boxes_xyxy[chosen]
    distances = np.linalg.norm(centres(own)[:, None] - centres(boxes_xyxy), axis=2) / sizes(own)[:, None]
    count: Array = (np.clip(3.5 - distances, 0, 1) * driving).sum(axis=1)
    return count


def _own_cues(tracks: Array, velocities: Array, speeds: Array) -> list[Array]:
    past, count = tracks["past"], speeds.shape[1]
    means = _window_means(past[:, 1 : HISTORY - 1])
    # A box that the picture's edge cuts has the wrong size, and so the wrong speed.
    known = (np.arange(count) + _WINDOW + 1 < tracks["age"][:, None]) & (means[..., INSIDE] > 1)
    known &= means[..., SEEN] > 0.1
    fastest = velocities[np.arange(len(speeds)), (speeds * known).argmax(axis=1)][:, None]
    astray = np.abs(velocities[..., 0] * fastest[..., 1] - velocities[..., 1] * fastest[..., 0])
    before, after, both = velocities[:, _LAG:], velocities[:, :-_LAG], known[:, _LAG:]
    speed_before = (speeds * known).max(axis=1)
    sideways = np.abs(before[..., 0] * after[..., 1] - before[..., 1] * after[..., 0]) / (speeds[:, _LAG:] + 0.3)
    moving = both & (speeds[:, _LAG:] > _LEAST_SPEED)
    return [
        speeds[:, 0],
        speed_before,
        speeds[:, 0] / (speed_before + 0.05),
        ((speeds[:, _LAG:] - speeds[:, :-_LAG]) * both).max(axis=1),
        (sideways * both).max(axis=1),
        (astray / (np.linalg.norm(fastest, axis=2) + 0.3) * known).max(axis=1),
        (np.abs(means[:, _LAG:, SHAPE] - means[:, :-_LAG, SHAPE]) * moving).max(axis=1),
        (means[..., MISMATCH] * known).max(axis=1),
        ((means[:, _LAG:, PSNR] - means[:, :-_LAG, PSNR]) * moving).max(axis=1),
        past[:, :5, SEEN].mean(axis=1),
        past[:, :3, MISMATCH].mean(axis=1),
    ]

"""Time to collision from one camera: a road user that grows, and keeps its bearing, is on a collision course."""

import math

import numpy as np

from edge_tad.arrays import Array
from edge_tad.events import Track
from edge_tad.perception.boxes import KINDS, VEHICLE, centres, sizes
from edge_tad.perception.scene import Scene
from edge_tad.perception.tracker import (
    ACROSS,
    DOWN,
    FLOW_GROWTH,
    GROWTH,
    HEIGHT_GROWTH,
    INSIDE,
    SEEN,
    growth_rates,
)
from edge_tad.scorers.heads import Candidates, FeatureScale, Range
from edge_tad.video.pictures import WIDTH

# Growth is for each second, and so is one over the time to collision. Distances are in the road user's own sizes.
WARNING_FEATURES = FeatureScale(
    {
        "flow_growth": Range(0.1, 1.2),
        "steady_growth": Range(0.1, 1.2),
        "lasting_growth": Range(0.1, 1.2),
        "agreed_growth": Range(0.1, 1.5),
        "latest_growth": Range(0.1, 1.5),
        "looming": Range(4.0, 60.0),
        "scenery_growth": Range(0.1, 0.5, against=True),  # in a narrow street, all that is parked grows fast
        "miss_distance": Range(0.3, 6.0, against=True),
        "distance_from_path": Range(0.3, 4.0, against=True),
        "inward_speed": Range(0.2, 2.5),
        "outward_speed": Range(0.2, 2.5, against=True),
        "downward_speed": Range(0.1, 1.0),
        "seen": Range(0.15, 0.7),
        "inside": Range(1.0, 8.0),
        "rider_or_person": Range(0.2, 1.0),
    }
)
_LEAST_AGE = 3  # frames
_SMALLEST = 16  # pixels; a smaller road user's growth is noise
_LONGEST_TTC_S = 4.0
_GROWTH_AGE_S = 0.25  # growth is a mean over the last half second, so it tells of this long ago
_MISSED_BY = 1.2  # sizes: half of it and half of our own vehicle, with a margin
_LOOK_AHEAD_S = 0.7
_SCENERY_RATE = 0.3  # of a running mean


def listed_tracks(scene: Scene) -> tuple[Track, ...]:
    """A fixed camera is on no collision course."""
    tracks = scene.tracks[(scene.tracks["age"] >= 1) & (scene.tracks["past"][:, :5, SEEN].max(axis=1) > 0)]
    times_s = times_to_collision(tracks) if scene.motion else np.full(len(tracks), np.nan)
    kinds = [KINDS[index] for index in tracks["kinds"].argmax(axis=1)]
    boxes = scene.frame.all_in_picture(tracks["box"])
    ttcs_s = [None if math.isnan(time_s) else time_s for time_s in times_s.tolist()]
    return tuple(map(Track, tracks["id"].tolist(), kinds, boxes, ttcs_s))


def times_to_collision(tracks: Array) -> Array:
    """In seconds, at the present speeds. NaN for a road user that is not on a collision course."""
    growth = growth_rates(tracks)
    on_course = _is_measurable(tracks) & (growth > 1 / _LONGEST_TTC_S) & (_miss_distances(tracks, growth) < _MISSED_BY)
    return np.where(on_course, np.maximum(1 / np.maximum(growth, 1e-6) - _GROWTH_AGE_S, 0), np.nan)


def _is_measurable(tracks: Array) -> Array:
    seen = tracks["past"][:, :4, SEEN].mean(axis=1) > 0.1
    return (tracks["age"] >= _LEAST_AGE) & (sizes(tracks["box"]) > _SMALLEST) & seen


def _miss_distances(tracks: Array, growth: Array) -> Array:
    """By how much it would pass the camera: the drift of its bearing, over the time until it is there."""
    return np.abs(tracks["past"][:, :3, ACROSS].mean(axis=1)) / np.maximum(growth, 0.05)


class WarningFeatures:
    def __init__(self) -> None:
        self._scenery_growth = 0.0

    def step(self, scene: Scene) -> Candidates:
        if scene.motion:
            self._scenery_growth += _SCENERY_RATE * (scene.motion.growth - self._scenery_growth)
        growth = growth_rates(scene.tracks)
        chosen = _is_measurable(scene.tracks) & (growth > 0.1)
        tracks = scene.tracks[chosen]
        rows = np.zeros((0, len(WARNING_FEATURES.names)), np.float32)
        if len(tracks):
            scenery = {"scenery_growth": np.full(len(tracks), self._scenery_growth)}
            rows = WARNING_FEATURES.rows(_measured(tracks, growth[chosen]) | scenery)
        return Candidates(rows, tracks["box"], np.full(len(tracks), scene.frame.time_s))


def _measured(tracks: Array, growth: Array) -> dict[str, Array]:
    past = tracks["past"]
    boxes = tracks["box"]
    size = sizes(boxes)
    from_middle = centres(boxes)[:, 0] - WIDTH / 2
    across = past[:, :3, ACROSS].mean(axis=1)
    return {
        "flow_growth": past[:, :5, FLOW_GROWTH].mean(axis=1),
        "steady_growth": np.sort(past[:, :5, GROWTH], axis=1)[:, 1],
        "lasting_growth": past[:, :10, HEIGHT_GROWTH].mean(axis=1),
        "agreed_growth": np.minimum(past[:, :5, GROWTH].mean(axis=1), past[:, :6, HEIGHT_GROWTH].mean(axis=1)),
        "latest_growth": growth_rates(tracks, frames=3),
        "looming": growth * size,
        "miss_distance": _miss_distances(tracks, growth),
        "distance_from_path": np.abs(from_middle / size + across * _LOOK_AHEAD_S),
        "inward_speed": -across * np.sign(from_middle),
        "outward_speed": across * np.sign(from_middle),
        "downward_speed": past[:, :3, DOWN].mean(axis=1),
        "seen": past[:, :4, SEEN].mean(axis=1),
        "inside": past[:, 0, INSIDE],
        "rider_or_person": 1 - tracks["kinds"][:, VEHICLE],
    }

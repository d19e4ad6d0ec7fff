"""The signs that a vehicle has just crashed, as a camera that stands still sees them.

The first stage proposes each new-looking vehicle that slowed where something moved fast. The features
tell how it got there, and whether it stays. Speeds are in a road user's own sizes a second: a car's size is about 3 m.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from edge_tad.arrays import Array
from edge_tad.perception.boxes import PERSON, TWO_WHEELER, centres, sizes
from edge_tad.perception.patches import new_shares
from edge_tad.perception.scene import Scene
from edge_tad.perception.stop_map import StopMap
from edge_tad.perception.tracker import (
    HISTORY,
    INSIDE,
    NOVELTY,
    RESTLESSNESS,
    SEEN,
    SMOOTHED_FRAMES,
    smoothed_velocities,
    trusted,
    window_means,
)
from edge_tad.scorers.heads import Candidates, FeatureScale, Range
from edge_tad.video.clock import PERIOD_S

_SCALE = FeatureScale(
    {
        # How it moved.
        "share_of_speed_left": Range(0.05, 1.0, against=True),
        "braking": Range(0.3, 2.5),
        "share_braked": Range(0.3, 0.9),
        "jolt": Range(0.3, 2.5),
        "abruptness": Range(1.5, 5.0),
        "swerve": Range(0.2, 1.5),
        "turning": Range(0.05, 1.0),
        # What met near it.
        "closing": Range(0.3, 2.5),
        "crossing": Range(0.3, 2.0),
        "momentum_exchanged": Range(0.2, 1.5),
        "both_jolted": Range(0.2, 1.2),
        "swerve_nearby": Range(0.1, 1.2),
        # Whether the wreck stays.
        "novelty": Range(0.1, 1.0),
        "new_share": Range(0.1, 0.8),
        "restlessness": Range(0.05, 0.8, against=True),
        "stopped_companion": Range(0.1, 1.0),
        "usual_stop": Range(2.0, 10.0, against=True),
        # How far the track can be trusted.
        "seen_now": Range(0.1, 0.5),
        "seen_overall": Range(0.15, 0.7),
        "size": Range(10.0, 30.0),
        "two_wheeler": Range(0.2, 1.0, against=True),
        "driving_nearby": Range(1.0, 6.0, against=True),
        "waiting_nearby": Range(1.0, 8.0, against=True),
        "driving_in_view": Range(2.0, 15.0, against=True),
    }
)
WRECK_FEATURES = (*_SCALE.names, "not_yet_standing")
NO_WRECKS = Candidates(np.zeros((0, len(WRECK_FEATURES)), np.float32), np.zeros((0, 4), np.float32), np.zeros(0))
_HELD_BACK = WRECK_FEATURES.index("not_yet_standing")
_TRACES = ("speed", "closing", "crossing", "momentum_exchanged", "both_jolted", "swerve_nearby")
_OF_OTHERS = [WRECK_FEATURES.index(name) for name in _TRACES[1:]]
_DEFLECTION = [WRECK_FEATURES.index(name) for name in ("turning", "swerve")]
_UNDEFLECTED = 0.2  # the share of their scale up to which others count, for a vehicle that stopped in a straight line
_LEAST_AGE = 5  # frames
_LAG = 6  # frames between the two velocities of a change
_AVERAGED_FRAMES = 3
_DRIVING = 0.5
_MOVING = 0.4
_STANDING = 0.25
_LEAST_NOVELTY = 0.15
_LEAST_NEW_SHARE = 0.2  # a track that a passer-by dragged along shows less
# A stop counts more and more between these. A vehicle that drives straight away from the camera seems to stop, briefly.
_CONFIRMING_S = (0.3, 1.5)
_AWAY = 0.7  # sizes: a vehicle that was this far from its place left the road there bare
_UNSEEN_FRAMES = 15  # before its track began, a wreck may have been there already
_WAITING_FRAMES = 20  # a vehicle that has stood for so long is in a queue, or parked
_TRACE_REACH = 2.2  # sizes
_NEIGHBOUR_REACH = 3.5
_COMPANION_REACH = 2.5


@dataclass(frozen=True)
class _Vehicles:
    tracks: Array
    velocities: Array  # (n, frames, 2), newest first
    speeds: Array  # (n, frames)
    centres: Array
    sizes: Array
    novelty: Array
    trusted: Array

    @classmethod
    def of(cls, scene: Scene) -> "_Vehicles":
        tracks = scene.tracks[(scene.tracks["age"] >= _LEAST_AGE) & (scene.tracks["kinds"][:, PERSON] < 0.5)]
        velocities = smoothed_velocities(tracks)
        speeds = np.hypot(velocities[..., 0], velocities[..., 1])
        novelty = tracks["past"][:, :3, NOVELTY].mean(axis=1)
        return cls(tracks, velocities, speeds, centres(tracks["box"]), sizes(tracks["box"]), novelty, trusted(tracks))


class _Traces:
    """Remembers where road users moved fast and where they met, since a track seldom survives a collision whole."""

    def __init__(self) -> None:
        self._frames: deque[Array] = deque(maxlen=HISTORY)  # rows of x, y, size, time and _TRACES

    def record(self, vehicles: _Vehicles, time_s: float) -> None:
        tracks = vehicles.tracks
        sure = vehicles.trusted
        now = vehicles.velocities[:, 0]
        before = np.where(tracks["age"][:, None] >= _LEAST_AGE + SMOOTHED_FRAMES, vehicles.velocities[:, _LAG - 1], now)
        moving = np.flatnonzero(sure & (np.maximum(vehicles.speeds[:, 0], np.hypot(*before.T)) > _MOVING))
        # Rows are the moving vehicles, and columns are all of them.
        sides = tracks["box"][:, 2:] - tracks["box"][:, :2]
        apart = vehicles.centres - vehicles.centres[moving, None]
        gap = (np.abs(apart) / (sides + sides[moving, None]) * 2).max(axis=2)  # 1 when the boxes just touch
        touch = np.clip((1.2 - gap) / 0.3, 0, 1) * _like_sized(vehicles.sizes, vehicles.sizes[moving, None]) * sure
        touch[np.arange(len(moving)), moving] = 0
        bottoms = tracks["box"][:, 3]
        depth_gap = np.abs(bottoms - bottoms[moving, None]) / np.maximum(sides[:, 1], sides[moving, None, 1])
        closing = ((before[moving, None] - before) * apart).sum(axis=2) / (np.linalg.norm(apart, axis=2) + 1)
        change = now - before
        jolt = np.hypot(*change.T)
        meetings = {
            "closing": closing * np.clip(1.5 - 2 * depth_gap, 0, 1),  # boxes that overlap at two depths never touch
            "crossing": np.sqrt(_cross(before[moving, None], before)),
            "momentum_exchanged": np.sqrt(np.maximum(-change[moving] @ change.T, 0)),
            "both_jolted": np.minimum(jolt[moving, None], jolt),
        }
        left = {name: (values * touch).max(axis=1, initial=0) for name, values in meetings.items()}
        left["speed"] = (vehicles.speeds[:, 0] * (tracks["past"][:, 0, INSIDE] > 1))[moving]
        is_whole = tracks["past"][:, : _LAG + SMOOTHED_FRAMES, INSIDE].min(axis=1) > 1
        left["swerve_nearby"] = (_sideways(now, before) * is_whole)[moving]
        place = vehicles.centres[moving], vehicles.sizes[moving], np.full(len(moving), time_s)
        self._frames.append(np.column_stack([*place, *(left[name] for name in _TRACES)]))

    def near(self, centres: Array, sizes: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """For each place, the strongest trace of each kind that was left near it, and when it was left."""
        traces = np.concatenate([*self._frames, np.array([[0, 0, 1, 0, *[0] * len(_TRACES)]])])
        distance = np.hypot(centres[:, :1] - traces[:, 0], centres[:, 1:] - traces[:, 1]) / sizes[:, None]
        weight = np.clip(_TRACE_REACH - distance, 0, 1) * _like_sized(traces[:, 2], sizes[:, None], tolerance=2.0)
        felt = weight[None] * traces[:, 4:].T[:, None]
        times_s = traces[felt.argmax(axis=2), 3]
        return dict(zip(_TRACES, felt.max(axis=2), strict=True)), dict(zip(_TRACES, times_s, strict=True))


def _like_sized(first: Array, second: Array, tolerance: float = 2.4) -> Array:
    """From 1 to 0. Road users of unlike sizes are at unlike distances."""
    return np.clip(tolerance - 2 * np.abs(np.log(first / second)), 0, 1)


class _RecentMean:
    """Averages each track's features over its last few frames. A track counts once it has been in all of them."""

    def __init__(self) -> None:
        self._recent: dict[int, list[Array]] = {}

    def step(self, ids: Array, rows: Array) -> tuple[Array, Array]:
        """The indices of the tracks that count, and their mean rows."""
        self._recent = {
            track: [*self._recent.get(track, ()), row][-_AVERAGED_FRAMES:]
            for track, row in zip(ids.tolist(), rows, strict=True)
        }
        runs = list(self._recent.values())
        lasting = [index for index, run in enumerate(runs) if len(run) == _AVERAGED_FRAMES]
        means = np.array([runs[index] for index in lasting]).mean(axis=1) if lasting else rows[:0]
        return np.array(lasting, int), means


class WreckFeatures:
    def __init__(self, stop_map: StopMap) -> None:
        self._stop_map = stop_map
        self._traces = _Traces()
        self._recent_mean = _RecentMean()

    def step(self, scene: Scene) -> Candidates:
        vehicles = _Vehicles.of(scene)
        self._traces.record(vehicles, scene.frame.time_s)
        chosen, found = self._propose(scene, vehicles)
        rows = NO_WRECKS.rows
        if len(chosen):
            measured = found | _motion_features(vehicles, chosen) | _surroundings(vehicles, chosen)
            measured["usual_stop"] = self._stop_map.stops_at(vehicles.centres[chosen])
            not_yet_standing = np.interp(measured["standing_s"], _CONFIRMING_S, (1, 0)).astype(np.float32)
            rows = np.column_stack([_SCALE.rows(measured), not_yet_standing])
        lasting, rows = self._recent_mean.step(vehicles.tracks["id"][chosen], rows)
        onsets_s = found["onset_s"][lasting] if len(lasting) else np.zeros(0)
        label = "collision" if scene.motion is None else "collision between others"
        boxes = vehicles.tracks["box"][chosen[lasting]]
        return Candidates(_without_passers_by(rows), boxes, onsets_s, label, _HELD_BACK)

    def _propose(self, scene: Scene, vehicles: _Vehicles) -> tuple[Array, dict[str, Array]]:
        """The first stage: the indices of its candidates, and what it measured of each."""
        speeds = vehicles.speeds
        slowed = speeds[:, 0] < np.maximum(_DRIVING, 0.5 * speeds.max(axis=1, initial=0))
        chosen = np.flatnonzero(slowed & (vehicles.novelty > _LEAST_NOVELTY))
        if not len(chosen):
            return chosen, {}
        found, left_s = self._traces.near(vehicles.centres[chosen], vehicles.sizes[chosen])
        found["onset_s"] = np.where(found["closing"] > _DRIVING, left_s["closing"], left_s["speed"])
        found["new_share"] = np.zeros(len(chosen), np.float32)
        if (stirred := found["speed"] > _DRIVING).any():  # the pixels cost the most, so they are compared last
            found["new_share"][stirred] = _new_shares(scene, vehicles.tracks[chosen[stirred]])
        kept = found["new_share"] > _LEAST_NEW_SHARE
        return chosen[kept], {name: values[kept] for name, values in found.items()}


def _without_passers_by(rows: Array) -> Array:
    """Traffic that passes a queue closes in and turns too. It counts as far as the vehicle was knocked aside."""
    rows = rows.copy()
    rows[:, _OF_OTHERS] = np.minimum(
        rows[:, _OF_OTHERS], rows[:, _DEFLECTION].max(axis=1, keepdims=True) + _UNDEFLECTED
    )
    return rows


def _motion_features(vehicles: _Vehicles, chosen: Array) -> dict[str, Array]:
    tracks = vehicles.tracks[chosen]
    velocities = vehicles.velocities[chosen]
    speeds = vehicles.speeds[chosen]
    past = tracks["past"]
    ages = tracks["age"][:, None]
    frames_ago = np.arange(speeds.shape[1])
    means = window_means(past[:, 1 : HISTORY - 1])
    # A box that the picture's edge cuts has the wrong size, and so the wrong speed.
    known = (frames_ago + SMOOTHED_FRAMES + 1 < ages) & (means[..., INSIDE] > 1) & (means[..., SEEN] > 0.1)
    top_speed = (speeds * known).max(axis=1)
    fastest = velocities[np.arange(len(chosen)), (speeds * known).argmax(axis=1)][:, None]
    braking = (speeds[:, _LAG:] - speeds[:, :-_LAG]) * known[:, _LAG:]
    later, earlier = velocities[:, :-_LAG], velocities[:, _LAG:]
    changes = np.linalg.norm(velocities[:, :-3] - velocities[:, 3:], axis=2) * known[:, 3:]
    standing = (speeds < _STANDING) & (frames_ago < ages - 3)
    return {
        "share_of_speed_left": speeds[:, 0] / (top_speed + 0.05),
        "braking": braking.max(axis=1),
        "share_braked": (braking / (speeds[:, _LAG:] + 0.3)).max(axis=1),
        "jolt": (np.linalg.norm(later - earlier, axis=2) * known[:, _LAG:]).max(axis=1),
        "abruptness": changes.max(axis=1) / (changes.sum(axis=1) / np.maximum(known[:, 3:].sum(axis=1), 1) + 0.05),
        "swerve": (_sideways(later, earlier) * known[:, _LAG:]).max(axis=1),
        "turning": (_sideways(velocities, fastest) * known).max(axis=1),
        "novelty": vehicles.novelty[chosen],
        "restlessness": past[:, 0, RESTLESSNESS],
        "standing_s": np.cumprod(standing, axis=1).sum(axis=1) * PERIOD_S,
        "seen_now": past[:, :5, SEEN].mean(axis=1),
        "seen_overall": past[:, :, SEEN].sum(axis=1) / np.minimum(tracks["age"], HISTORY),
        "size": vehicles.sizes[chosen],
        "two_wheeler": tracks["kinds"][:, TWO_WHEELER],
    }


def _new_shares(scene: Scene, tracks: Array) -> Array:
    """Against the frames in which each vehicle was elsewhere. A track that slipped onto the roadside shows little."""
    frames_ago = np.array([scene.now.number - each.number for each in scene.earlier])
    steps = tracks["past"][:, :, :2] * PERIOD_S
    ways = (np.arange(HISTORY) < frames_ago[:, None]) @ steps
    was_away = (np.hypot(ways[..., 0], ways[..., 1]) > _AWAY) | (frames_ago > tracks["age"][:, None] + _UNSEEN_FRAMES)
    was_away[:, 0] = True  # the oldest frame always counts
    return new_shares(scene.now, tracks["box"], scene.earlier, was_away)


def _cross(first: Array, second: Array) -> Array:
    return np.abs(first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0])


def _sideways(velocities: Array, earlier: Array) -> Array:
    """The speed across the earlier direction, which a slow vehicle hardly has."""
    return _cross(velocities, earlier) / (np.hypot(earlier[..., 0], earlier[..., 1]) + 0.3)


def _surroundings(vehicles: _Vehicles, chosen: Array) -> dict[str, Array]:
    """Among many, tracks get mixed up and boxes meet by chance. A second vehicle that just stopped speaks for it."""
    own_sizes = vehicles.sizes[chosen, None]
    distances = np.linalg.norm(vehicles.centres[chosen, None] - vehicles.centres, axis=2) / own_sizes
    distances[np.arange(len(chosen)), chosen] = np.inf
    near = np.clip(_NEIGHBOUR_REACH - distances, 0, 1)
    speeds = vehicles.speeds[:, 0]
    top_speeds = vehicles.speeds.max(axis=1)
    just_stopped = (speeds < 0.3) * np.clip(2 * vehicles.novelty, 0, 1) * np.clip(top_speeds, 0, 1)
    alike = _like_sized(vehicles.sizes, own_sizes)
    beside = np.clip(_COMPANION_REACH - distances, 0, 1) * alike
    waiting = vehicles.trusted & (vehicles.speeds[:, :_WAITING_FRAMES].max(axis=1) < 0.3)
    return {
        "stopped_companion": (beside * just_stopped).max(axis=1),
        "driving_nearby": (near * np.clip(speeds / _DRIVING - 0.5, 0, 1)).sum(axis=1),
        "waiting_nearby": (near * alike * waiting).sum(axis=1),
        "driving_in_view": np.full(len(chosen), np.count_nonzero(vehicles.trusted & (top_speeds > _DRIVING))),
    }

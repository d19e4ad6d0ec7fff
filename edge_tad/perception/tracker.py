"""Follows road users: their look carries each track from frame to frame, and detections keep its box true.

Velocity comes from the look alone. A detector's box jitters and jumps when two vehicles touch, which is exactly
when the velocity matters.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from edge_tad.arrays import Array
from edge_tad.perception.boxes import (
    KINDS,
    PERSON,
    Detections,
    areas,
    box_iou,
    centres,
    greedy_match,
    intersections,
    sizes,
)
from edge_tad.perception.camera_motion import Motion
from edge_tad.perception.patches import follow
from edge_tad.video.clock import PERIOD_S
from edge_tad.video.pictures import HEIGHT, WIDTH

HISTORY = 40  # frames
MOST_TRACKS = 48
SMOOTHED_FRAMES = 4
# What a track records at each frame.
ACROSS, DOWN = 0, 1  # its velocity, in its own sizes a second, with the camera's turning taken out
SEEN = 2  # the score of its detection, or 0
MISMATCH = 3  # of its patch against the last frame's
INSIDE = 4  # pixels from the picture's edge
GROWTH = 5  # of its patch, in a second: one over the time to collision
NOVELTY = 6  # how unlike its patch is to all that the place showed a few seconds ago; near 0 for the same look
RESTLESSNESS = 7  # likewise, a moment ago
FLOW_GROWTH = 8  # the same as dense flow gives it
HEIGHT_GROWTH = 9  # and as its box does
_RECORDED = 10
TRACK = np.dtype(
    [
        ("id", np.int64),
        ("box", np.float32, 4),
        ("velocity", np.float32, 2),  # pixels a second
        ("kinds", np.float32, len(KINDS)),
        ("age", np.int32),
        ("unseen", np.int32),
        ("past", np.float32, (HISTORY, _RECORDED)),  # newest first
    ]
)
_SMALLEST = 7  # pixels
_FLOW_SIZE = 24  # pixels; dense flow blurs a smaller road user into its background
_ONE_HOT = np.eye(len(KINDS), dtype=np.float32)
_GOOD_MATCH = 0.5  # mismatch
_LONGEST_UNSEEN = 30  # frames without a detection, while its look holds
_LONGEST_LOST = 6  # and when it does not
_LONGEST_UNSEEN_MOVING = 8  # from a moving camera, a look that holds is often the background's
_CANVAS = np.array([[0, 0, WIDTH, HEIGHT]], np.float32)


def trusted(tracks: Array) -> Array:
    """The tracks that are surely on a vehicle."""
    return (tracks["age"] >= 5) & (tracks["kinds"][:, PERSON] < 0.5) & (tracks["past"][:, :8, SEEN].mean(axis=1) > 0.15)


def window_means(values: Array) -> Array:
    """Over each SMOOTHED_FRAMES along axis 1."""
    count = values.shape[1] - SMOOTHED_FRAMES + 1
    total: Array = np.add.reduce([values[:, start : start + count] for start in range(SMOOTHED_FRAMES)])
    return total / SMOOTHED_FRAMES


def smoothed_velocities(tracks: Array, frames: int = HISTORY) -> Array:
    """(n, frames - 5, 2), newest first: a median of three, which removes a single wrong match, and then a mean."""
    steps = tracks["past"][:, :frames, :2]
    newer, middle, older = steps[:, :-2], steps[:, 1:-1], steps[:, 2:]
    return window_means(np.clip(middle, np.minimum(newer, older), np.maximum(newer, older)))


def growth_rates(tracks: Array, frames: int = 5) -> Array:
    """The median of three measures, as a walker's box and a vehicle that comes out from behind another fool any one."""
    return np.sort(tracks["past"][:, :frames, [GROWTH, FLOW_GROWTH, HEIGHT_GROWTH]].mean(axis=1), axis=1)[:, 1]


class Tracker:
    def __init__(self, sure_score: float, ids: Iterator[int]) -> None:
        self._sure_score = sure_score
        self.tracks = np.zeros(0, TRACK)
        self._last: Array | None = None
        self._ids = ids
        self._frames_since_detection = 0

    def step(
        self, levels: Array, step_s: float, shake: Array, found: Detections | None, motion: Motion | None
    ) -> Array:
        """The tracks after this frame, which comes as its `blur_levels`. `found` is None if the detector rested."""
        last, self._last = self._last, levels
        self._frames_since_detection += 1
        claimed = np.zeros(0, int)
        if last is not None and len(self.tracks):
            claimed = self._advance(last, levels, max(step_s, 0.03), shake, found, motion)
        if found is not None:
            self._frames_since_detection = 0
            self._retire(_LONGEST_UNSEEN_MOVING if motion else _LONGEST_UNSEEN)
            self._start(found, claimed)
        return self.tracks

    def _advance(
        self, last: Array, levels: Array, step_s: float, shake: Array, found: Detections | None, motion: Motion | None
    ) -> Array:
        """Moves every track on by one frame, and returns the detections that they claimed."""
        tracks = self.tracks = self.tracks.copy()  # the last frame's may still be read
        before = tracks["box"].copy()
        size = sizes(tracks["box"])[:, None]
        predicted = tracks["velocity"] * step_s + shake
        growth = np.zeros(len(tracks))
        if motion:  # a moving camera's tracks cannot wait to learn their own velocity, and grow as it nears them
            flow, growth = motion.inside(before + np.tile(predicted, 2))
            predicted += (flow * step_s / PERIOD_S - predicted) * np.where(size > _FLOW_SIZE, 0.7, 0.3)
            growth = np.clip(growth * step_s / PERIOD_S, -0.2, 0.3) * (size[:, 0] > _FLOW_SIZE)
        matches = follow(last, levels, before, predicted)
        held = matches.mismatch < _GOOD_MATCH
        steps = np.where(held[:, None], matches.steps, predicted)
        boxes = before + np.tile(steps, 2) + (before - np.tile(centres(before), 2)) * growth[:, None]

        now = np.zeros((len(tracks), _RECORDED), np.float32)
        columns = np.zeros(0, int)
        if found is None:
            now[:, SEEN] = tracks["past"][:, 0, SEEN]
        else:
            frames = self._frames_since_detection
            is_young = tracks["age"] <= frames
            rows, columns = greedy_match(_affinity(boxes, is_young, held, found), 0.2)
            detected = found.boxes_xyxy[columns]
            slip = (centres(detected) - centres(boxes[rows])) / frames
            # When the look is lost the detection is all there is: a new, fast vehicle, or one that spins.
            steps[rows] += slip * np.where(held[rows], 0, np.where(is_young[rows], 1, 0.5))[:, None]
            boxes[rows] += (detected - boxes[rows]) * (1 - np.where(held[rows], 0.6, 0.2)[:, None] ** frames)
            tracks["unseen"] += frames
            tracks["unseen"][rows] = 0
            tracks["kinds"][rows] += 0.3 * (_ONE_HOT[found.kinds[columns]] - tracks["kinds"][rows])
            now[rows, SEEN] = found.scores[columns]

        velocity = (steps - shake) / step_s
        tracks["velocity"] += (velocity - tracks["velocity"]) * np.where(tracks["age"] < 2, 1, 0.6)[:, None]
        tracks["box"] = boxes
        tracks["age"] += 1
        now[:, [ACROSS, DOWN]] = velocity / size
        now[:, GROWTH] = matches.growth * held / step_s
        now[:, FLOW_GROWTH] = growth / step_s
        now[:, HEIGHT_GROWTH] = np.log((boxes[:, 3] - boxes[:, 1] + 1) / (before[:, 3] - before[:, 1] + 1)) / step_s
        now[:, MISMATCH] = matches.mismatch
        now[:, INSIDE] = np.minimum(boxes[:, :2], _CANVAS[:, 2:] - boxes[:, 2:]).min(axis=1)
        tracks["past"] = np.concatenate([now[:, None], tracks["past"][:, :-1]], axis=1)
        return columns

    def _retire(self, longest_unseen: int) -> None:
        tracks = self.tracks
        boxes = tracks["box"]
        unseen = tracks["unseen"]
        held = tracks["past"][:, 0, MISMATCH] < _GOOD_MATCH
        keep = unseen <= np.minimum(np.where(held, longest_unseen, _LONGEST_LOST), tracks["age"] - unseen + 2)
        keep &= (intersections(boxes, _CANVAS)[:, 0] > 0.5 * areas(boxes)) & (sizes(boxes) >= _SMALLEST - 1)
        # Of two tracks on one road user, the younger goes.
        keep &= ~np.tril(box_iou(boxes, boxes) * keep > 0.7, -1).any(axis=1)
        self.tracks = tracks[keep]

    def _start(self, found: Detections, claimed: Array) -> None:
        boxes = found.boxes_xyxy
        fresh = (found.scores > self._sure_score) & (sizes(boxes) >= _SMALLEST)
        fresh[claimed] = False
        if fresh.any():
            fresh &= box_iou(boxes, self.tracks["box"]).max(axis=1, initial=0) < 0.5
        if not fresh.any():
            return
        tracks = np.zeros(np.count_nonzero(fresh), TRACK)
        tracks["id"] = list(islice(self._ids, len(tracks)))
        tracks["box"] = boxes[fresh]
        tracks["kinds"] = _ONE_HOT[found.kinds[fresh]]
        tracks["past"][:, 0, SEEN] = found.scores[fresh]
        tracks = np.concatenate([self.tracks, tracks])
        if len(tracks) > MOST_TRACKS:  # in a crowd, the small and the long parked give way
            pace = np.abs(tracks["past"][:, :, :2].mean(axis=1)).sum(axis=1)
            worth = sizes(tracks["box"]) * np.where((tracks["age"] > HISTORY) & (pace < 0.05), 0.2, 1)
            tracks = tracks[np.sort(np.argsort(-worth)[:MOST_TRACKS])]
        self.tracks = tracks


def _affinity(boxes_xyxy: Array, young: Array, held: Array, found: Detections) -> Array:
    """Overlap; and for a young track with no known velocity, nearness to a box of its size."""
    affinity = box_iou(boxes_xyxy, found.boxes_xyxy)
    if (adrift := young & ~held).any():
        size = sizes(boxes_xyxy[adrift])[:, None]
        distance = np.linalg.norm(centres(boxes_xyxy[adrift])[:, None] - centres(found.boxes_xyxy), axis=2) / size
        alike = np.abs(np.log(sizes(found.boxes_xyxy) / size)) < 0.4
        affinity[adrift] = np.maximum(affinity[adrift], alike * (0.3 - 0.07 * distance))
    return affinity

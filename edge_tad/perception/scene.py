"""The one perception layer, for both kinds of camera: road users, their tracks, and the camera's own motion."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.inference.manifest import Camera
from edge_tad.perception.boxes import Detections, ObjectDetector, Traffic
from edge_tad.perception.camera_motion import FlowEstimator, Motion, ShakeEstimator
from edge_tad.perception.patches import Snapshot, blur_levels, patch_distance
from edge_tad.perception.tracker import (
    NOVELTY,
    RESTLESSNESS,
    SMOOTHED_FRAMES,
    Tracker,
    smoothed_velocities,
    trusted,
)
from edge_tad.video.clock import PERIOD_S
from edge_tad.video.frames import Frame

DETECTION_PERIOD_S = 0.2  # in between, their look alone carries the tracks
_KEPT_EVERY = 4  # frames
_KEPT_FRAMES = 14  # so the oldest is 5 to 6 s old
_TOO_RECENT = 3  # a vehicle that has just stopped may already be in the newest ones
_MOMENT_FRAMES = 5
_SLOW_SPEED = 1.0  # sizes a second; a faster road user is plainly not at rest


@dataclass(frozen=True)
class Scene:
    frame: Frame
    tracks: Array  # of TRACK
    now: Snapshot
    earlier: tuple[Snapshot, ...]  # a few a second, oldest first
    motion: Motion | None  # a dashcam's dense optical flow, from its second frame on

    def since(self, number: int) -> "Scene":
        """As if the video had begun with that frame."""
        frames = self.now.number - number
        tracks = self.tracks.copy()
        tracks["age"] = np.minimum(tracks["age"], frames)
        tracks["past"][:, frames + 1 :] = 0
        return replace(self, tracks=tracks, earlier=tuple(each for each in self.earlier if each.number >= number))

    def traffic(self) -> Traffic:
        vehicles = self.tracks[trusted(self.tracks)]
        velocities = smoothed_velocities(vehicles, frames=SMOOTHED_FRAMES + 2)[:, 0]
        return Traffic(vehicles["id"], vehicles["box"], velocities, self.now)


class Perception:
    """Sees one unbroken run of frames."""

    def __init__(
        self, camera: Camera, detector: ObjectDetector, lap: Callable[[str], None], ids: Iterator[int]
    ) -> None:
        self._detector = detector
        self._lap = lap
        self._flow_estimator = FlowEstimator() if camera == "dashcam" else None
        self._shake_estimator = ShakeEstimator()
        self._tracker = Tracker(detector.sure_score, ids)
        self._offset = np.zeros(2)
        self._frames = 0
        self._slot: int | None = None
        self._found_xyxy = np.zeros((0, 4), np.float32)
        self._kept: deque[Snapshot] = deque(maxlen=_KEPT_FRAMES)
        self._latest: deque[Snapshot] = deque(maxlen=_MOMENT_FRAMES)

    def step(self, frame: Frame, seeks_wrecks: bool = True) -> Scene:
        """Without `seeks_wrecks`, the tracks' novelty and restlessness are not measured."""
        found = self._detect(frame)
        self._lap("road users")
        motion = None
        if self._flow_estimator:
            tenths = max(frame.step_s / PERIOD_S, 0.3)
            motion = self._flow_estimator.step(frame.gray, tenths)
            shift = motion.shift * tenths if motion else np.zeros(2)
        else:
            shift = self._shake_estimator.step(frame.gray, self._found_xyxy)
        self._offset = self._offset + shift
        self._lap("camera motion")
        now = Snapshot(self._frames, blur_levels(frame.gray), self._offset, cv2.mean(frame.gray)[0])
        tracks = self._tracker.step(now.levels, frame.step_s, shift, found, motion)
        if self._frames % _KEPT_EVERY == 0:
            self._kept.append(now)
        self._latest.append(now)
        self._frames += 1
        if seeks_wrecks:
            self._compare_with_the_past(tracks, now)
        self._lap("tracking")
        return Scene(frame, tracks, now, tuple(self._kept), motion)

    def look_ahead(self, frame: Frame) -> None:
        if _detection_slot(frame.time_s) != _detection_slot(frame.time_s - PERIOD_S):
            self._detector.look_ahead(frame)

    def _detect(self, frame: Frame) -> Detections | None:
        """Once in each slot of the stream's clock, so that each part of a split file picks the same frames."""
        slot = _detection_slot(frame.time_s)
        if slot == self._slot:
            self._detector.overlook(frame)
            return None
        self._slot = slot
        found = self._detector.find(frame)
        self._found_xyxy = found.boxes_xyxy
        return found

    def _compare_with_the_past(self, tracks: Array, snapshot: Snapshot) -> None:
        """Tells a road user that has just come to rest from a track that slipped onto a parked one or the road."""
        now = tracks["past"][:, 0]
        now[:, [NOVELTY, RESTLESSNESS]] = 1
        slow = np.flatnonzero(np.hypot(now[:, 0], now[:, 1]) < _SLOW_SPEED)
        if len(slow):
            kept = list(self._kept)[::2]  # half of them tell as much, and every slow track is compared
            # The second is used early, as a camera's exposure is often still settling in its first frame.
            earlier = kept[: max(min(len(kept) - 1, 2), len(kept) - _TOO_RECENT, 1)]
            distances = patch_distance(snapshot, tracks["box"][slow], [*earlier, self._latest[0]])
            now[slow, NOVELTY] = distances[:-1].min(axis=0)
            now[slow, RESTLESSNESS] = distances[-1]


def _detection_slot(time_s: float) -> int:
    return int((time_s + PERIOD_S / 2) / DETECTION_PERIOD_S)

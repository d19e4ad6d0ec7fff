"""Scores a dashcam's frames: for a crash of its own vehicle, for one between others, and for one that is coming."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from edge_tad.perception.boxes import ObjectDetector
from edge_tad.perception.camera_motion import CELLS
from edge_tad.perception.scene import Perception, Scene
from edge_tad.perception.stop_map import StopMap
from edge_tad.scorers.collision_course import WARNING_FEATURES, WarningFeatures, listed_tracks
from edge_tad.scorers.contract import Scorer, ScorerFactory, ScorerOutput, StreamOptions
from edge_tad.scorers.heads import Candidates, LinearHead, strongest
from edge_tad.scorers.impact_features import AFTERMATH_FEATURES, IMPACT_FEATURES, Aftermath, ImpactCues, ImpactFeatures
from edge_tad.scorers.loading import Loader
from edge_tad.scorers.wreck_features import NO_WRECKS, WRECK_FEATURES, WreckFeatures
from edge_tad.video.frames import Frame

HEADS = {
    "impact": IMPACT_FEATURES,
    "aftermath": AFTERMATH_FEATURES,
    "wreck": WRECK_FEATURES,
    "warning": WARNING_FEATURES.names,
}
_CREEPING = 1.8  # speed. Below it the view is much like a fixed camera's, and is judged by the same head too


def load(loader: Loader) -> ScorerFactory:
    return partial(DashcamScorer, loader.heads(HEADS), loader.object_detectors())


@dataclass(frozen=True)
class Measured:
    """All that a frame gives before any head weighs it."""

    cues: ImpactCues
    wrecks: Candidates
    courses: Candidates


class DashcamFeatures:
    def __init__(self) -> None:
        self.is_driving = False
        self._stands_from = 0  # a frame's number
        self._impact = ImpactFeatures()
        self._wrecks: WreckFeatures | None = None  # while it stands or creeps
        self._warning = WarningFeatures()

    def step(self, scene: Scene) -> Measured | None:
        courses = self._warning.step(scene)
        cues = self._impact.step(scene, threat=float(courses.rows.sum(axis=1).max(initial=0)) / 2)
        self.is_driving = cues is not None and (cues.speed >= _CREEPING or cues.lit < 1)
        if self.is_driving:
            self._stands_from = scene.now.number + 1
            self._wrecks = None
            wrecks = NO_WRECKS
        else:
            self._wrecks = self._wrecks or WreckFeatures(StopMap())
            # When the camera's own vehicle stops, all that it sees seems to stop with it.
            wrecks = self._wrecks.step(scene.since(self._stands_from))
        return Measured(cues, wrecks, courses) if cues else None


class DashcamScorer(Scorer):
    def __init__(
        self, heads: Mapping[str, LinearHead], new_detector: Callable[[], ObjectDetector], options: StreamOptions
    ) -> None:
        self._heads = heads
        self._stopwatch = options.stopwatch
        self._perception = Perception("dashcam", new_detector(), options.stopwatch.lap, options.track_ids)
        self._features = DashcamFeatures()
        self._aftermath = Aftermath(heads["impact"])

    def step(self, frame: Frame) -> ScorerOutput | None:
        scene = self._perception.step(frame, seeks_wrecks=not self._features.is_driving)
        measured = self._features.step(scene)
        if measured is None or scene.motion is None:
            return None
        own = self._aftermath.step(measured.cues)
        output = strongest(self._heads, {"aftermath": own, "wreck": measured.wrecks}, frame)
        threat = strongest(self._heads, {"warning": measured.courses}, frame)
        self._stopwatch.lap("heads")
        is_own = output.label == own.label
        return replace(
            output,
            heat=partial(scene.motion.intrusion.reshape, CELLS[::-1]) if is_own else output.heat,
            threat_xyxy=threat.box_xyxy if threat.strength >= 0 else None,
            tracks=listed_tracks(scene),
        )

    def look_ahead(self, frame: Frame) -> None:
        self._perception.look_ahead(frame)

"""Scores a fixed camera's frames by the vehicle that looks most as if it has just crashed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from edge_tad.perception.boxes import ObjectDetector
from edge_tad.perception.scene import Perception, Scene
from edge_tad.perception.stop_map import StopMap
from edge_tad.scorers.collision_course import listed_tracks
from edge_tad.scorers.contract import Scorer, ScorerFactory, ScorerOutput, StreamOptions
from edge_tad.scorers.heads import Candidates, LinearHead, strongest
from edge_tad.scorers.loading import Loader
from edge_tad.scorers.wreck_features import WRECK_FEATURES, WreckFeatures
from edge_tad.video.frames import Frame

_WARM_UP_FRAMES = 8  # a track needs as many before it can be a candidate


def load(loader: Loader) -> ScorerFactory:
    return partial(FixedScorer, loader.heads({"wreck": WRECK_FEATURES}), loader.object_detectors())


class FixedFeatures:
    def __init__(self, stop_map: StopMap) -> None:
        self._wrecks = WreckFeatures(stop_map)
        self._frames = 0

    def step(self, scene: Scene) -> Candidates | None:
        candidates = self._wrecks.step(scene)
        self._frames += 1
        return candidates if self._frames > _WARM_UP_FRAMES else None


class FixedScorer(Scorer):
    def __init__(
        self, heads: dict[str, LinearHead], new_detector: Callable[[], ObjectDetector], options: StreamOptions
    ) -> None:
        self._heads = heads
        self._options = options
        self._perception = Perception("fixed", new_detector(), options.stopwatch.lap, options.track_ids)
        self._features = FixedFeatures(options.stop_map)

    def step(self, frame: Frame) -> ScorerOutput | None:
        scene = self._perception.step(frame)
        candidates = self._features.step(scene)
        if candidates is None:
            return None
        watched = candidates.only(self._options.zones.hold(frame, candidates.boxes_xyxy))
        output = strongest(self._heads, {"wreck": watched}, frame)
        self._options.stopwatch.lap("heads")
        return replace(output, traffic=scene.traffic(), tracks=listed_tracks(scene))

    def look_ahead(self, frame: Frame) -> None:
        self._perception.look_ahead(frame)

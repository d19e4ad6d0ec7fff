"""Scores a dashcam's frames from how the picture jolts, swerves and changes."""

from functools import partial

from edge_tad.backends.contract import Runner
from edge_tad.scorers.contract import Evidence, ScorerFactory, Setting
from edge_tad.scorers.dashcam import nearness
from edge_tad.scorers.dashcam.trends import Trends, names
from edge_tad.scorers.head import Head
from edge_tad.scorers.loading import Loader
from edge_tad.video.frame import Frame

CALM = -4.0  # the strength of ordinary driving, from which the smoothing starts
_SMOOTHING = 0.3  # one odd frame is not a crash
_LAG_S = 0.5  # of the cues' running means and the smoothing together


def load(loader: Loader) -> ScorerFactory:
    asks_nearness = any(cue.startswith(nearness.NAMES) for cue in loader.bundle.manifest.preprocessing.cues)
    road_users = loader.graph("road_users", threads=1) if asks_nearness else None
    return partial(DashcamScorer, Head(loader, names(asks_nearness)), road_users)


def smoothed(last: float, logit: float) -> float:
    return last + _SMOOTHING * (logit - last)


class DashcamScorer:
    def __init__(self, head: Head, road_users: Runner | None, setting: Setting) -> None:
        self._head, self._stopwatch = head, setting.stopwatch
        self._trends, self._strength = Trends(road_users), CALM

    def step(self, frame: Frame) -> Evidence | None:
        trends = self._trends.step(frame)
        self._stopwatch.lap("cues")
        if trends is None:
            return None
        self._strength = smoothed(self._strength, float(self._head.weigh(trends[None])[0]))
        self._stopwatch.lap("head")
        return Evidence(self._strength, frame.time_s - _LAG_S, label="collision", heat=self._trends.cues.heat)

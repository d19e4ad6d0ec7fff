"""How far each cue stands out from its own recent past.

A cue's own level is left out, as it tells a blurry, bumpy camera from a sharp one far better than a crash from a
drive. Nearness and rest are the exceptions: they mean the same on any camera.
"""

import numpy as np

from edge_tad.arrays import Array
from edge_tad.backends.contract import Runner
from edge_tad.scorers.dashcam import nearness
from edge_tad.scorers.dashcam.cues import FLOORS, DashcamCues
from edge_tad.video.frame import Frame

_RATES = np.array([0.5, 0.25, 0.1, 0.04], np.float32)[:, None]  # of four running means: a fifth of a second to 2.5 s
_WARM_UP_FRAMES = 6
_CHANGE, _LIVELY = list(FLOORS).index("change"), 2.3  # two thirds of all driving changes the picture more


def names(road_users: bool) -> tuple[str, ...]:
    near = nearness.NAMES * road_users
    return (*(f"{cue}{view}" for view in ("_rise", "_surge") for cue in (*FLOORS, *near)), *near, "at_rest")


class Trends:
    def __init__(self, road_users: Runner | None) -> None:
        self.cues, self._road_users = DashcamCues(), road_users
        self._means: Array = np.zeros((len(_RATES), 1), np.float32)
        self._seen = 0

    def step(self, frame: Frame) -> Array | None:
        """In the order of `names`. None while there is no past to stand out from."""
        if (cues := self.cues.step(frame)) is None:
            return None
        if self._road_users:
            cues = np.concatenate([cues, nearness.nearness(self._road_users, frame.gray)], dtype=np.float32)
        self._seen += 1
        self._means = self._means + np.maximum(_RATES, 1 / self._seen) * (cues - self._means)
        now, lately, before, long_before = self._means
        trends = np.concatenate(
            [lately - long_before, now - before, lately[len(FLOORS) :], [max(_LIVELY - now[_CHANGE], 0)]],
            dtype=np.float32,
        )
        return trends if self._seen > _WARM_UP_FRAMES else None

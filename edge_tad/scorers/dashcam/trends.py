"""How far each cue stands out from its own recent past.

A cue's own level is left out. It tells a blurry, bumpy camera from a sharp one far better than a crash from a drive.
"""

import numpy as np

from edge_tad.arrays import Array
from edge_tad.scorers.dashcam.cues import FLOORS, DashcamCues
from edge_tad.video.frame import Frame

NAMES = tuple(f"{cue}{view}" for view in ("_rise", "_surge") for cue in FLOORS)
_RATES = np.array([0.5, 0.25, 0.1, 0.04], np.float32)[:, None]  # of four running means: a fifth of a second to 2.5 s
_WARM_UP_FRAMES = 6


class Trends:
    def __init__(self) -> None:
        self._cues = DashcamCues()
        self._means = np.zeros((len(_RATES), len(FLOORS)), np.float32)
        self._seen = 0

    def step(self, frame: Frame) -> Array | None:
        """In the order of NAMES. None while there is no past to stand out from."""
        if (cues := self._cues.step(frame)) is None:
            return None
        self._seen += 1
        self._means += np.maximum(_RATES, 1 / self._seen) * (cues - self._means)
        now, lately, before, long_before = self._means
        return np.concatenate([lately - long_before, now - before]) if self._seen > _WARM_UP_FRAMES else None

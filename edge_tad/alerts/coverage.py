"""Counts the seconds that were really judged."""

from collections import deque

from edge_tad.video.lookout import LONGEST_STEP_S
from edge_tad.video.sampling import PERIOD_S
from edge_tad.video.stillness import FROZEN_AFTER_QUIET_S


class Coverage:
    def __init__(self) -> None:
        self.judged_s = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=round(2 * FROZEN_AFTER_QUIET_S / PERIOD_S))

    def judged(self, time_s: float) -> None:
        """A judged frame covers the time since the one before it, unless that is too long ago."""
        step_s = time_s - self._recent[-1][0] if self._recent else PERIOD_S
        step_s = step_s if step_s <= LONGEST_STEP_S else PERIOD_S
        self._recent.append((time_s, step_s))
        self.judged_s += step_s

    def withdraw(self, since_s: float) -> None:
        """A frozen picture is known for one only some seconds later."""
        while self._recent and self._recent[-1][0] > since_s:
            self.judged_s = max(0.0, round(self.judged_s - self._recent.pop()[1], 6))

"""A scored clip beside its label, and the rules that say what an alert counts as."""

from dataclasses import dataclass

import numpy as np

from edge_tad.arrays import Array
from edge_tad.errors import VideoError
from edge_tad.evaluation.manifest import CrashLabel
from edge_tad.evaluation.traces import Trace
from edge_tad.video.sampling import PERIOD_S

EARLY_S, LATE_S = 1.0, 3.0  # an alert counts from this long before the start to this long after the impact


@dataclass(frozen=True)
class Crash:
    start_s: float
    impact_s: float
    end_s: float

    @classmethod
    def timed(cls, label: CrashLabel, frame_times_s: Array) -> "Crash":
        last = len(frame_times_s) - 1
        if label.impact_frame > last:
            raise VideoError(f"its impact_frame is {label.impact_frame}, but its last frame is {last}")
        return cls(*map(float, frame_times_s[[label.start_frame, label.impact_frame, min(label.end_frame, last)]]))


def before_any_crash(times_s: Array, crash: Crash | None) -> Array:
    """Where an alert is a false alarm. What follows a crash counts neither way."""
    return times_s < (crash.start_s - EARLY_S if crash else np.inf)


def in_time(times_s: Array, crash: Crash) -> Array:
    """Where an alert catches the crash."""
    return ~before_any_crash(times_s, crash) & (times_s <= crash.impact_s + LATE_S)


@dataclass(frozen=True)
class Case:
    name: str
    scene: str
    crash: Crash | None
    trace: Trace

    @property
    def negative(self) -> Array:
        """The samples that were judged, and in which an alert would be false."""
        mask: Array = self.trace.valid & before_any_crash(self.trace.times_s, self.crash)
        return mask

    @property
    def negative_s(self) -> float:
        steps_s = np.diff(self.trace.times_s, prepend=-PERIOD_S)
        return float(steps_s[self.negative].sum())

    @property
    def labels(self) -> Array:
        times_s = self.trace.times_s
        if self.crash is None:
            return np.zeros(len(times_s), bool)
        return (times_s >= self.crash.start_s - 1e-3) & (times_s <= self.crash.end_s + 1e-3)

    def false_alarms(self, alerts_s: Array) -> Array:
        false: Array = alerts_s[before_any_crash(alerts_s, self.crash)]
        return false

    def delay_s(self, alerts_s: Array) -> float | None:
        """From the impact to the first alert that counts. None if there is none."""
        if self.crash is None or not (caught := alerts_s[in_time(alerts_s, self.crash)]).size:
            return None
        return float(caught[0] - self.crash.impact_s)

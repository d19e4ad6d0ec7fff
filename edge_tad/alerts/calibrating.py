"""Sets a model's levels from the strengths that it gave to normal video."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_tad.alerts.accidents import HOLD_S
from edge_tad.alerts.rates import Run, threshold_for
from edge_tad.bundle.manifest import Calibration
from edge_tad.video.sampling import PERIOD_S

SHORTEST_S = 3.0
_SUPPORT = 3  # with no alarm in the time that should bring this many, the rate is shown at 95 % confidence
_TAIL_SHARE, _LEAST_TAIL = 0.1, 8  # of the peaks, to which an exponential tail is fitted
_RARER = 10  # each level of risk is this many times rarer in normal video than the one below


@dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    hours: float
    hours_needed: float

    @property
    def supported(self) -> bool:
        return self.hours >= self.hours_needed


def calibrated(runs: Sequence[Run], alarms_per_day: float, earlier: Calibration | None) -> Calibrated:
    """Video too short for the rate gives an extrapolated threshold, which never goes below an `earlier` one."""
    strengths = np.concatenate([run[1] for run in runs])
    hours, hours_needed = len(strengths) * PERIOD_S / 3600, _SUPPORT * 24 / alarms_per_day
    allowed = alarms_per_day * hours / 24
    peaks = np.sort(np.concatenate([_peaks(run) for run in runs if len(run[0])]))
    tail = peaks[-max(_LEAST_TAIL, round(_TAIL_SHARE * len(peaks))) :]
    scale = max(float(np.mean(tail - tail[0])), 0.1 * float(strengths.std()), 1e-4)
    low = threshold_for(runs, allowed)
    method = f"{alarms_per_day:g} false alarms a day, measured on {hours:.2g} hours of normal video"
    if hours < hours_needed:
        low = max(low, float(tail[0]) + scale * math.log(len(tail) / allowed))
        method = method.replace("measured on", "extrapolated from")
        if earlier and earlier.low >= low:
            return Calibrated(earlier, hours, hours_needed)
    typical, step = min(float(np.median(strengths)), low - scale), scale * math.log(_RARER)
    return Calibrated(Calibration(typical, low, low + step, low + 2 * step, method), hours, hours_needed)


def _peaks(run: Run) -> np.ndarray:
    """The greatest strength in each stretch that would count as one alarm."""
    return np.maximum.reduceat(run[1], np.flatnonzero(np.diff(run[0] // HOLD_S, prepend=-1)))

"""How many alerts a threshold would have raised on recorded strengths, and the threshold for a given number."""

from collections.abc import Sequence

import numpy as np

from edge_tad.alerts.accidents import HOLD_S
from edge_tad.arrays import Array

Run = tuple[Array, Array]  # times in seconds, and the strength at each


def alert_times(run: Run, threshold: float) -> Array:
    """When `Accidents` would open an event."""
    times_s = run[0][run[1] >= threshold]
    opening: Array = times_s[np.diff(times_s, prepend=-np.inf) > HOLD_S]
    return opening


def threshold_for(runs: Sequence[Run], alerts: float) -> float:
    """The lowest threshold that raises at most `alerts` on `runs`, as do all the thresholds above it."""
    strengths = np.unique(np.concatenate([run[1] for run in runs]))
    # Far enough down, alerts merge and their number falls again, so the search gallops down from the top.
    passing, step = len(strengths), 1
    while step and passing:
        index = max(passing - step, 0)
        if sum(len(alert_times(run, strengths[index])) for run in runs) <= alerts:
            passing, step = index, max(1, (len(strengths) - index) // 4)
        else:
            step //= 2
    if passing == 0:
        return float(np.nextafter(strengths[-1], np.inf)) if len(strengths) == 1 else float(strengths[0])
    return float(np.nextafter(strengths[passing - 1], np.inf))

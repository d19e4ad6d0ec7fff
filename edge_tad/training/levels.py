"""Sets a trained model's levels from strengths that it gave to scenes it had not seen."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_tad.alerts.rates import threshold_for
from edge_tad.arrays import Array
from edge_tad.bundle.manifest import Calibration
from edge_tad.evaluation.cases import Crash, in_time
from edge_tad.video.sampling import PERIOD_S

FALSE_ALARMS_PER_HOUR = 2.0


@dataclass(frozen=True)
class Scored:
    times_s: Array
    strengths: Array
    normal: Array  # the frames that surely show no crash
    crash: Crash | None


def folds(scenes: dict[str, bool], count: int) -> dict[str, int]:
    """A fold for each scene. The values say which scenes hold crashes, and those are dealt out evenly."""
    order = sorted(scenes, key=lambda scene: (scenes[scene], hashlib.sha256(scene.encode()).digest()))
    return {scene: index % count for index, scene in enumerate(order)}


def levels(scored: Sequence[Scored], per_hour: float = FALSE_ALARMS_PER_HOUR) -> tuple[Calibration, float]:
    """The calibration, and the share of the crashes that reach its threshold."""
    normal = [(run.times_s[run.normal], run.strengths[run.normal]) for run in scored]
    quiet = np.concatenate([strengths for _, strengths in normal])
    hours = len(quiet) * PERIOD_S / 3600
    typical, low = float(np.median(quiet)), threshold_for(normal, per_hour * hours)
    peaks = np.array([r.strengths[in_time(r.times_s, r.crash)].max(initial=typical) for r in scored if r.crash])
    step = max(low - typical, 1e-3) / 20
    medium, high = np.quantile(np.append(peaks[peaks >= low], low), [0.25, 0.55]).tolist()
    medium = max(medium, low + step)
    method = (
        f"low gives {per_hour:g} false alarms an hour on {hours * 60:.0f} minutes of unseen scenes; "
        "of the crashes caught there, 75 % reach medium and 45 % reach high"
    )
    calibration = Calibration(min(typical, low - step), low, medium, max(high, medium + step), method)
    return calibration, float(np.mean(peaks >= low))

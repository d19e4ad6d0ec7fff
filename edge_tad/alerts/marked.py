"""Moves a threshold past the false alarms that someone marked, as far as the crashes that they marked allow."""

from collections.abc import Sequence
from dataclasses import dataclass

from edge_tad.bundle.manifest import Calibration

# A clip starts the scorer afresh, so its peak is near the live one and not the same.
_MARGIN = 0.05  # of the way from the typical strength to the threshold


@dataclass(frozen=True)
class Marked:
    calibration: Calibration
    silenced: int
    caught: int


def fitted_to_marks(earlier: Calibration, false_peaks: Sequence[float], crash_peaks: Sequence[float]) -> Marked:
    """It never goes down, and never loses a marked crash that the earlier threshold catches."""
    margin = _MARGIN * (earlier.low - earlier.typical)
    ceiling = min((peak - margin for peak in crash_peaks if peak >= earlier.low), default=float("inf"))
    low = max([earlier.low, *(peak + margin for peak in false_peaks if peak + margin <= ceiling)])
    rise, method = low - earlier.low, "raised past false alarms that were marked"
    raised = Calibration(earlier.typical, low, earlier.medium + rise, earlier.high + rise, method) if rise else earlier
    return Marked(raised, sum(peak < low for peak in false_peaks), sum(peak >= low for peak in crash_peaks))

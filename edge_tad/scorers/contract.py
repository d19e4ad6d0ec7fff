"""What every scorer offers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from edge_tad.events import Box
from edge_tad.stopwatch import Stopwatch
from edge_tad.video.frame import Frame


@dataclass(frozen=True)
class Evidence:
    strength: float  # on the scorer's own scale; the bundle's calibration turns it into a score
    onset_s: float  # when what it saw began
    box_xyxy: Box | None = None
    label: str | None = None
    raw: float | None = None  # a published method's own value for this frame, where the strength smooths it
    skipped: bool = False  # a network rested, and its last output stood in


@dataclass(frozen=True)
class Setting:
    """What one stream tells its scorers."""

    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    calm_below: float = -math.inf  # the strength under which networks may skip frames


class Scorer(Protocol):
    """Sees one unbroken run of frames. After a gap or a cut, a new scorer takes over."""

    def step(self, frame: Frame) -> Evidence | None:
        """None while it warms up."""


# Holds the loaded networks, which all of its scorers share.
ScorerFactory = Callable[[Setting], Scorer]

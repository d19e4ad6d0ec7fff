"""What every scorer offers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from edge_tad.arrays import Array
from edge_tad.events import Box
from edge_tad.road_users.traffic import Traffic
from edge_tad.stopwatch import Stopwatch
from edge_tad.video.frame import Frame
from edge_tad.video.zones import Zones


@dataclass(frozen=True)
class Evidence:
    strength: float  # on the scorer's own scale; the bundle's calibration turns it into a score
    onset_s: float  # when what it saw began
    box_xyxy: Box | None = None
    label: str | None = None
    raw: float | None = None  # a published method's own value for this frame, where the strength smooths it
    skipped: bool = False  # a network rested, and its last output stood in
    heat: Callable[[], Array] | None = None  # where the evidence lies, over the canvas at any size; 0 or more
    traffic: Traffic | None = None  # from a scorer that follows vehicles


@dataclass(frozen=True)
class Setting:
    """What one stream tells its scorers."""

    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    calm_below: float = -math.inf  # the strength under which networks may skip frames
    zones: Zones = field(default_factory=Zones)


class Scorer(Protocol):
    """Sees one unbroken run of frames. After a gap or a cut, a new scorer takes over."""

    def step(self, frame: Frame) -> Evidence | None:
        """None while it warms up."""


# Holds the loaded networks, which all of its scorers share.
ScorerFactory = Callable[[Setting], Scorer]

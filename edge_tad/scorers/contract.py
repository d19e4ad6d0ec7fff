"""What every scorer offers."""

from dataclasses import dataclass
from typing import Protocol

from edge_tad.video.frame import Box, Frame


@dataclass(frozen=True)
class Evidence:
    strength: float  # on the scorer's own scale; the bundle's calibration turns it into a score
    onset_s: float  # when what it saw began
    box_xyxy: Box | None = None
    label: str | None = None


class Scorer(Protocol):
    """Sees one unbroken run of frames. After a gap or a cut, a new scorer takes over."""

    def step(self, frame: Frame) -> Evidence | None:
        """None while it warms up."""

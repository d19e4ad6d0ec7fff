"""What every scorer offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter

from edge_tad.arrays import Array
from edge_tad.events import Box, Track
from edge_tad.inference.manifest import Manifest
from edge_tad.perception.boxes import Traffic
from edge_tad.perception.stop_map import StopMap
from edge_tad.video.frames import Frame
from edge_tad.video.zones import Zones


class Stopwatch:
    def __init__(self) -> None:
        self.stages_ms: dict[str, float] = {}
        self._mark = perf_counter()

    def start(self) -> None:
        self.stages_ms = {}
        self._mark = perf_counter()

    def lap(self, stage: str) -> None:
        """Charges the time since the last lap to `stage`."""
        mark, self._mark = self._mark, perf_counter()
        self.stages_ms[stage] = self.stages_ms.get(stage, 0) + (self._mark - mark) * 1e3


@dataclass(frozen=True)
class ScorerOutput:
    strength: float  # on the scorer's own scale; the bundle's calibration turns it into a score
    onset_s: float  # when what it saw began
    box_xyxy: Box | None = None
    label: str | None = None
    raw: float | None = None  # a published method's own value for this frame, where the strength smooths it
    skipped: bool = False  # the frame was not scored, and the last output stood in
    may_skip: bool = False  # the scorer can do without the next frames, even if they move
    heat: Callable[[], Array] | None = None  # where the evidence lies, over the canvas at any size; 0 or more
    traffic: Traffic | None = None  # from a scorer that follows vehicles
    tracks: tuple[Track, ...] = ()
    threat_xyxy: Box | None = None  # a road user that the camera's own vehicle is about to hit
    if_it_ends: "ScorerOutput | None" = None  # the verdict on a candidate that is still open, should no frame follow
    rows: Mapping[str, Array] = field(default_factory=dict)  # the candidates' features, by the head that weighed them


@dataclass(frozen=True)
class StreamOptions:
    """What one stream tells its scorers."""

    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    calm_below: float = -math.inf  # the strength under which networks may skip frames
    zones: Zones = field(default_factory=Zones)
    stop_map: StopMap = field(default_factory=StopMap)
    track_ids: Iterator[int] = field(default_factory=count)


class Scorer(ABC):
    """Sees one unbroken run of frames. After a gap or a cut, a new scorer takes over."""

    @abstractmethod
    def step(self, frame: Frame) -> ScorerOutput | None:
        """None while it warms up."""

    def skip(self, frame: Frame) -> None:  # noqa: B027
        """Takes note of a frame that is skipped after `may_skip`."""

    def look_ahead(self, frame: Frame) -> None:  # noqa: B027
        """The part of scoring a later frame that needs no earlier one. A file's decoding thread calls it early."""


# Holds the loaded networks, which all of its scorers share.
ScorerFactory = Callable[[StreamOptions], Scorer]


@dataclass(frozen=True)
class Model:
    """A bundle, loaded on one back end."""

    manifest: Manifest
    new_scorer: ScorerFactory
    on_gpu: bool = False

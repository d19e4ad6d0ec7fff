"""What scanning one recording found. It is small, so that it can be stored and sent between processes."""

from collections import Counter

from msgspec import Struct

from edge_tad.events import Event, Origin, Summary
from edge_tad.pipeline.verdict import summary_of

NOT_JUDGED = 255  # in `scores`, whose other values are hundredths
HEAT_SIZE = (96, 64)


class Look(Struct, frozen=True):
    """Where the model looked, at an event's peak."""

    time_s: float
    heat: bytes  # HEAT_SIZE, over the whole upright picture


class Ends(Struct, frozen=True):
    """Thumbnails of the first and the last samples, which tell whether one file follows another."""

    size: tuple[int, int]
    first: list[bytes]
    last: list[tuple[float, bytes]]


class Scanned(Struct, frozen=True):
    source: str
    events: list[Event]  # each once, when it has ended
    camera: str | None = None  # None if it could not be read at all
    length_s: float = 0.0
    judged_s: float = 0.0
    samples: int = 0
    scores: bytes = b""  # one for each tenth of a second
    looks: dict[str, Look] = {}  # by event id; msgspec copies it
    ends: Ends | None = None
    carried_over: bool = False  # an accident that began in the file before goes on in this one

    @classmethod
    def unreadable(cls, source: str, cause: str) -> "Scanned":
        return cls(source, [Origin(source).event("error", 0.0, 0.0, 0.0, label=cause)])

    @property
    def summary(self) -> Summary | None:
        if self.camera is None:
            return None
        counts: Counter[str] = Counter(event.type for event in self.events)
        counts["carried over"] = self.carried_over
        return summary_of(Origin(self.source), self.camera, counts, self.judged_s, self.length_s, self.samples)

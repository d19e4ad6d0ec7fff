"""What every kind of recording offers."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

from edge_tad.arrays import Array
from edge_tad.video.picture import Picture
from edge_tad.video.spans import Span


@dataclass(frozen=True)
class Shot:
    picture: Picture
    time_ns: int  # from the recording's first picture; never goes back


@dataclass(frozen=True)
class Damage:
    time_ns: int
    cause: str


class Recording(Protocol):
    @property
    def duration_s(self) -> float | None:
        """The length that the recording claims, if any."""

    @property
    def fps(self) -> float: ...

    def frame_times_s(self) -> Array:
        """The time of every picture, for labels that count frames."""

    def read(self, every_picture: bool = False) -> Generator[Shot | Damage, None, None]:
        """Every picture that a stream would score and the last one, in order; others may be left out."""

    def read_spans(self, spans: Sequence[Span]) -> Generator[Shot, None, None]:
        """Every picture in these stretches, in order."""

    def glimpses(self, count: int, apart_s: float) -> Generator[Shot, None, None]:
        """Up to `count` pictures that are cheap to reach, spread over the recording and `apart_s` or more apart."""

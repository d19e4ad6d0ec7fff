"""What every kind of recording offers."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

from edge_tad.video.picture import Picture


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

    def read(self) -> Generator[Shot | Damage, None, None]:
        """Every picture that a stream would score and the last one, in order; others may be left out."""

    def glimpses(self, count: int, length_s: float) -> Generator[list[Shot], None, None]:
        """Up to `count` stretches spread over the recording, each as its first and its last picture."""

"""What a benchmark is asked, and what it found. `--json` prints the second, and a saved one can be read back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from edge_tad.errors import EdgeTadError
from edge_tad.scorers.loading import Network

_MOST_BYTES = 16_000_000


@dataclass(frozen=True)
class Job:
    video: Path | None
    model: str | None
    yolo: Path | None
    backend: str
    deadline_ms: float
    skip: bool
    seconds: float


class Times(msgspec.Struct, frozen=True):
    median_ms: float
    p99_ms: float
    p95_ms: float | None = None
    worst_ms: float | None = None

    @classmethod
    def of(cls, times_ms: Sequence[float]) -> "Times":
        return cls(*(round(float(value), 3) for value in np.percentile(times_ms, [50, 99, 95, 100])))


class Bench(msgspec.Struct, frozen=True, kw_only=True, tag="bench"):
    """A value is None where the device, or a saved run, does not give it."""

    model: str
    backend: str
    video: str
    frames: int
    stages: dict[str, Times]
    total: Times
    deadline_ms: float
    deadline_met: bool
    deadline_misses: int | None = None
    skipped_share: float | None = None
    cpu: str | None = None
    gpu: str | None = None
    networks: tuple[Network, ...] = ()
    frames_per_second: float | None = None
    cameras: int | None = None
    cold_start_s: float | None = None
    memory_mb: float | None = None
    gpu_memory_mb: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    totals_ms: tuple[float, ...] = ()


def read_saved(path: Path) -> list[Bench]:
    if path.stat().st_size > _MOST_BYTES:
        raise EdgeTadError(f"{path}: it is past the limit of {_MOST_BYTES // 1_000_000} MB")
    try:
        runs = msgspec.json.Decoder(Bench).decode_lines(path.read_text("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EdgeTadError(f"{path}: it is not what `edge-tad bench` saves: {error}") from None
    if not runs:
        raise EdgeTadError(f"{path}: it is empty")
    return runs

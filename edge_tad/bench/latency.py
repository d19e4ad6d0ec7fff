"""Times each stage of scoring, frame by frame."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from edge_tad.detector import Detector
from edge_tad.errors import VideoError
from edge_tad.video.recording import Recording, Shot

_FEWEST_FRAMES, _MOST_FRAMES = 300, 3000  # a short video is played again, so that a 99th percentile means something
_MOST_S = 30.0


@dataclass(frozen=True)
class StageTime:
    median_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Latency:
    frames: int
    stages: dict[str, StageTime]
    total: StageTime


def measure(detector: Detector, recording: Recording) -> Latency:
    """Over the judged frames. Decoding counts every picture since the last sampled one, and nothing overlaps."""
    frames: list[dict[str, float]] = []
    until = perf_counter() + _MOST_S
    while len(frames) < _FEWEST_FRAMES and (not frames or perf_counter() < until):
        frames += _one_pass(detector, recording, until)
        if not frames:
            raise VideoError("no frame of it could be judged, so there is nothing to time")
    stages = defaultdict(list)
    for frame in frames:
        for stage, time_ms in frame.items():
            stages[stage].append(time_ms)
    total = _summed_up([sum(frame.values()) for frame in frames])
    return Latency(len(frames), {stage: _summed_up(times) for stage, times in stages.items()}, total)


def _one_pass(detector: Detector, recording: Recording, until: float) -> list[dict[str, float]]:
    stream, frames, decode_ms = detector.stream(), [], 0.0
    with closing(recording.read()) as items:
        mark = perf_counter()
        for item in items:
            decode_ms += (perf_counter() - mark) * 1e3
            if isinstance(item, Shot) and (result := stream.see(item.picture, item.time_ns)).sampled:
                if result.strength is not None:
                    frames.append({"decode": decode_ms, **stream.stages_ms})
                decode_ms = 0.0
            mark = perf_counter()
            if len(frames) == _MOST_FRAMES or (frames and mark > until):
                break
    return frames


def _summed_up(times_ms: list[float]) -> StageTime:
    return StageTime(*(round(float(value), 3) for value in np.percentile(times_ms, [50, 99])))

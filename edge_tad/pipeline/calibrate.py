"""Scores normal video, and writes the model out again with a threshold to suit it."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_tad.alerts.calibrating import SHORTEST_S, Calibrated, calibrated
from edge_tad.alerts.rates import Run
from edge_tad.bundle.manifest import UNCALIBRATED
from edge_tad.bundle.reading import Bundle
from edge_tad.bundle.writing import copy_bundle
from edge_tad.detector import Detector
from edge_tad.errors import VideoError
from edge_tad.pipeline.scan import play
from edge_tad.progress import OnProgress
from edge_tad.video.finding import naming, open_recording
from edge_tad.video.folder import DEFAULT_FPS
from edge_tad.video.recording import Damage
from edge_tad.video.sampling import PERIOD_S


@dataclass(frozen=True)
class Normal:
    """A recording, and the times in it that show normal traffic."""

    path: Path
    fps: float = DEFAULT_FPS  # of a folder of frames
    includes: Callable[[float], bool] = lambda time_s: True


def calibrate(
    bundle: Bundle, detector: Detector, video: Sequence[Normal], per_day: float, out: Path, on_progress: OnProgress
) -> Calibrated:
    runs: list[Run] = []
    for normal in video:
        runs.append(_run(detector, normal, lambda done: on_progress("Calibrating", (len(runs) + done) / len(video))))
    if (judged_s := sum(len(times_s) for times_s, _ in runs) * PERIOD_S) < SHORTEST_S:
        raise VideoError(f"only {judged_s:.1f} s of the video could be judged, and calibration needs {SHORTEST_S:g} s")
    earlier = bundle.manifest.calibration
    found = calibrated(runs, per_day, None if earlier == UNCALIBRATED else earlier)
    copy_bundle(bundle, out, found.calibration)
    return found


def peak_of(detector: Detector, path: Path) -> float:
    return float(_run(detector, Normal(path), lambda done: None)[1].max(initial=-np.inf))


def _run(detector: Detector, normal: Normal, on_progress: Callable[[float], None]) -> Run:
    values = array("d")
    with naming(normal.path):
        recording = open_recording(normal.path, normal.fps)
        for item in play(recording.read(), detector.stream(skip=False), normal.includes):
            if not isinstance(item, Damage) and (result := item[1]).strength is not None:
                values.extend((result.time_s, result.strength))
                on_progress(min(item[0].time_ns / 1e9 / (recording.duration_s or np.inf), 1))
    return np.array(values[::2]), np.array(values[1::2])

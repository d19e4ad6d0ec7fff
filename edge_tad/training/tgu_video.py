"""Shares one camera's video between training and calibration, and stores the training frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from edge_tad.arrays import Array
from edge_tad.errors import VideoError
from edge_tad.pipeline.calibrate import Normal
from edge_tad.progress import OnProgress
from edge_tad.scorers.tgu import view_of
from edge_tad.training.frame_store import FrameStore
from edge_tad.video.finding import naming, open_recording
from edge_tad.video.usable import usable_frames

_SHORTEST_S = 20.0
_STRETCH_S = 6.0
_HELD_OUT_EVERY = 6  # stretches
_MOST_HELD_OUT_S, _MOST_TRAINING_S = 120.0, 1800.0  # from longer video, stretches are taken evenly


@dataclass(frozen=True)
class Stretches:
    """All the video end to end, cut into stretches of a few seconds."""

    paths: Sequence[Path]
    starts_s: Sequence[float]  # one for each path, and then the whole length
    fps: float

    @classmethod
    def of(cls, paths: Sequence[Path], fps: float) -> "Stretches":
        lengths_s = []
        for path in paths:
            with naming(path):
                recording = open_recording(path, fps)
                lengths_s.append(recording.duration_s or len(recording.frame_times_s()) / recording.fps)
        if sum(lengths_s) < _SHORTEST_S:
            raise VideoError(f"there is {sum(lengths_s):.0f} s of video, and fitting needs {_SHORTEST_S:g} s or more")
        return cls(paths, np.cumsum([0, *lengths_s]).tolist(), fps)

    def held_out(self, video: int, time_s: float) -> bool:
        every = max(min(_HELD_OUT_EVERY, self.starts_s[-1] // _STRETCH_S), self.starts_s[-1] // _MOST_HELD_OUT_S)
        return self._stretch(video, time_s) % every == every // 2

    def trained_on(self, video: int, time_s: float) -> bool:
        taken = self._stretch(video, time_s) % -(-self.starts_s[-1] // _MOST_TRAINING_S) == 0
        return taken and not self.held_out(video, time_s)

    def for_calibration(self) -> list[Normal]:
        return [Normal(path, self.fps, partial(self.held_out, video)) for video, path in enumerate(self.paths)]

    def _stretch(self, video: int, time_s: float) -> float:
        return (self.starts_s[video] + time_s) // _STRETCH_S


def store_frames(stretches: Stretches, side: int, path: Path, on_progress: OnProgress) -> FrameStore:
    """Each frame's row says whether it is held out, and how many frames of its run come before it."""

    def frames() -> Iterator[tuple[Array, tuple[float, ...]]]:
        for video, source in enumerate(stretches.paths):
            last_role, before = None, 0
            with naming(source):
                for frame, restart in usable_frames(open_recording(source, stretches.fps).read(), "fixed"):
                    role = stretches.held_out(video, frame.time_s), stretches.trained_on(video, frame.time_s)
                    last_role, before = role, 0 if restart or role != last_role else before + 1
                    if any(role):
                        yield frame.colour(view_of(side)), (role[0], before)
                    on_progress("Reading", min((stretches.starts_s[video] + frame.time_s) / stretches.starts_s[-1], 1))

    return FrameStore(path, side, frames())

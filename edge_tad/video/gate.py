"""Decides, for one camera, which pictures a scorer gets and when its history no longer holds: dark, frozen or cut."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.video.clock import Sampler
from edge_tad.video.cuts import LEAST_CONTRAST, Cut, CutDetector, Thumbnail
from edge_tad.video.frames import Frame, Preprocessor
from edge_tad.video.pictures import Damage, TimedFrame

_FREEZE_CELL = 8  # pixels
_CODEC_CHANGE = 4  # grey levels by which a key frame can alter a cell of a repeated picture
_MOVING_CHANGE = 10  # grey levels in one cell
_LEAST_MOTION = 33  # grey levels, summed over such cells
_STEADY = 0.5  # of the recent motion; traffic that brakes to rest falls below this first
_PLAIN_MOTION = 600  # nothing brakes from this much to rest within two frames
_NOISE_GONE = 0.5  # of the pixels that changed while things moved
_MARGIN = 3  # cells; traffic that leaves the picture stops changing it abruptly too
_NOISY_SHARE = 0.002  # of the pixels; a live sensor changes more in most frames, even after compression
_SETTLING_S = 1.0  # an encoder keeps refining a repeated picture about this long
_SIGN_OF_LIFE = 0.05  # changed share of the pixels, summed over frames
_FROZEN_AFTER_STALL_S = 5.0
FROZEN_AFTER_QUIET_S = 12.0  # longer than the key frames of a heavily compressed, still street are apart

LONGEST_STEP_S = 0.45  # motion cannot be followed across more
_MOTION_CELL = 4  # pixels: half of the smallest road user that is followed
_CHANGE = 6  # grey levels in a cell; compression and a sensor's noise stay under it


def _cell_means(image: Array, side: int) -> Array:
    return cv2.resize(image, None, fx=1 / side, fy=1 / side, interpolation=cv2.INTER_AREA)


class FreezeDetector:
    """A picture is *stalled* when steady motion stops from one frame to the next, and the sensor's noise with it."""

    def __init__(self) -> None:
        self.stalled = False
        self.alive_s = 0.0  # when the picture last showed that it is live
        self.frozen_since_s = 0.0  # if it turns out to be frozen
        self.motion_step_s: float | None = None  # if this picture shows plain motion, the time since the last new one
        self._changed_s = 0.0
        self._last: Array | None = None
        self._motions: deque[int] = deque(maxlen=6)
        # The changed share of the last frames, where they moved. Two, as a freeze between samples cuts one step short.
        self._moving: deque[float] = deque(maxlen=2)
        self._life = 0.0
        self._noisy: deque[bool] = deque(maxlen=5)

    def frozen(self, time_s: float) -> bool:
        return time_s - self.alive_s >= (_FROZEN_AFTER_STALL_S if self.stalled else FROZEN_AFTER_QUIET_S)

    def lifeless(self, time_s: float) -> bool:
        """Whether there has been no sign of life from the start, for long enough to expect one."""
        return self.alive_s <= _SETTLING_S and time_s >= 3 * _SETTLING_S

    def see(self, gray: Array, time_s: float) -> None:
        last, self._last = self._last, gray
        if last is None:
            self.alive_s = self.frozen_since_s = time_s
            return
        change = cv2.absdiff(gray, last)
        cells = _cell_means(change, _FREEZE_CELL)
        share = cv2.countNonZero(change) / change.size
        self._noisy.append(share > _NOISY_SHARE)
        self._life += share
        changed = bool(cells.max() > _CODEC_CHANGE)
        if changed or (time_s - self.alive_s > _SETTLING_S and sum(self._noisy) >= 4):
            self.stalled = False
        elif share < _NOISE_GONE * max(self._moving, default=0):
            self.stalled = True
        inner = cells[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
        self._motions.append(int(inner[inner > _MOVING_CHANGE].sum()))
        steady = self._motions[-1] >= np.clip(_STEADY * max(self._motions), _LEAST_MOTION, _PLAIN_MOTION)
        self._moving.append(share if steady else 0)
        self.motion_step_s = time_s - self._changed_s if self._motions[-1] >= _LEAST_MOTION else None
        self._changed_s = time_s if changed else self._changed_s
        if changed or (not self.stalled and self._life > _SIGN_OF_LIFE):
            # The first key frame of a frozen picture passes for a sign of life, so the last faint sign may be false.
            self.frozen_since_s = time_s if changed else self.alive_s
            self.alive_s = time_s
            self._life = 0.0


class MotionGate:
    """Measures for how long nothing in the picture has moved."""

    def __init__(self) -> None:
        self._anchor: tuple[Array, float] | None = None

    def see(self, gray: Array, time_s: float) -> float:
        """Against the first frame of the rest and not the last one, so that no motion is too slow to notice."""
        if self._anchor:
            change = cv2.absdiff(gray, self._anchor[0])
            if _cell_means(change, _MOTION_CELL).max() <= _CHANGE:
                return time_s - self._anchor[1]
        self._anchor = gray, time_s
        return 0.0


@dataclass(frozen=True)
class FrameStatus:
    """What one sampled picture is good for."""

    frame: Frame
    usable: bool = False
    restart: bool = False  # earlier frames say nothing about this one
    moved: bool = False  # it shows another view
    blind: Literal["camera_dark", "camera_frozen"] | None = None
    blind_since_s: float = 0.0
    still_s: float = 0.0  # for so long, nothing has moved


class FrameGate:
    def __init__(self, camera: str) -> None:
        self.freeze_detector = FreezeDetector()
        self._camera = camera
        self._cut_detector = CutDetector(camera)
        self._motion_gate = MotionGate()
        self._dark_since_s: float | None = None
        self._last_usable: Frame | None = None

    def see(self, frame: Frame, thumbnail: Thumbnail, panning: bool = False) -> FrameStatus:
        freeze = self.freeze_detector
        freeze.see(frame.gray, frame.time_s)
        if thumbnail.contrast < LEAST_CONTRAST:
            self._dark_since_s = frame.time_s if self._dark_since_s is None else self._dark_since_s
            return FrameStatus(frame, blind="camera_dark", blind_since_s=self._dark_since_s)
        self._dark_since_s = None
        if freeze.frozen(frame.time_s):
            return FrameStatus(frame, blind="camera_frozen", blind_since_s=freeze.frozen_since_s)
        if panning:
            self._last_usable = None
            return FrameStatus(frame, restart=True, moved=True)
        if freeze.stalled:
            return FrameStatus(frame)
        last = self._last_usable
        broken = last is None or frame.time_s - last.time_s > LONGEST_STEP_S or frame.bars != last.bars
        if broken:
            self._cut_detector = CutDetector(self._camera)
        cut = self._cut_detector.see(frame.gray, thumbnail)
        if cut is Cut.SUSPECTED:
            return FrameStatus(frame)
        self._last_usable = frame
        if last:
            frame = replace(frame, step_s=frame.time_s - last.time_s)
        still_s = self._motion_gate.see(frame.gray, frame.time_s)
        return FrameStatus(frame, True, restart=broken or cut is not Cut.NONE, moved=cut is Cut.VIEW, still_s=still_s)


def sampled_frames(items: Iterable[TimedFrame | Damage]) -> Iterator[Frame]:
    """The first picture of each slot, whatever it shows."""
    sampler = Sampler()
    preprocessor = Preprocessor()
    for item in items:
        if isinstance(item, TimedFrame) and sampler.takes(item.time_ns):
            yield preprocessor.frame(item.picture, item.time_ns / 1e9)


def usable_frames(items: Iterable[TimedFrame | Damage], camera: str) -> Iterator[tuple[Frame, bool]]:
    """The frames that a scorer would be given, for training and export, and whether each begins a new run."""
    gate = FrameGate(camera)
    for frame in sampled_frames(items):
        status = gate.see(frame, Thumbnail.of(frame.gray))
        if status.usable:
            yield status.frame, status.restart

"""The signs of a crash in a dashcam's picture, each as a logarithm, for one frame."""

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.scorers.dashcam.motion import CELLS, Motion, MotionMeter, X, Y, camera_part
from edge_tad.video.frame import Frame
from edge_tad.video.sampling import PERIOD_S

# Each cue with its floor: a value under that is noise, and the logarithm should not magnify it.
FLOORS = {
    "pan": 0.2,
    "tilt": 0.2,
    "roll": 0.15,
    "advance": 0.2,
    "retreat": 0.2,
    "pan_jolt": 0.15,
    "tilt_jolt": 0.15,
    "roll_jolt": 0.15,
    "braking": 0.15,
    "speed": 0.2,
    "stray_flow": 0.1,
    "stray_jolt": 0.1,
    "stray_flow_ahead": 0.2,
    "stray_jolt_ahead": 0.2,
    "crossing": 0.2,
    "looming": 0.1,
    "change": 0.05,
    "unexplained": 0.05,
    "unexplained_ahead": 0.05,
    "blurring": 0.03,
    "intrusion": 1.0,
    "intrusion_ahead": 2.0,
    "intrusion_near": 2.0,
    "local_jolt": 0.3,
    "local_stray": 0.3,
    "detail_shift": 0.05,
    "intruded_area": 0.005,
    "hidden_area": 0.005,
}
_FLOORS = np.array(list(FLOORS.values()))
_AHEAD = np.exp(-((X / 0.55) ** 2) - ((Y - 0.1) / 0.4) ** 2)  # where the vehicle is going
_NEAR = np.exp(-((X / 1.1) ** 2) - ((Y - 0.15) / 0.4) ** 2)  # and what passes the bonnet's corners
_INTRUDED = (12, 30)  # grey levels, in a cell that something came into and in one that it hides
_TIMING = (0.6, 1.67)  # what repeated frames and rounded timestamps can do to the length of a step


class DashcamCues:
    def __init__(self) -> None:
        self._meter = MotionMeter()
        self._last: Motion | None = None

    def heat(self) -> Array:
        """The change that the flow does not explain, in each cell of the last frame."""
        return self._last.intrusion.reshape(CELLS[::-1]) if self._last else np.zeros(CELLS[::-1])

    def step(self, frame: Frame) -> Array | None:
        """float32, in the order of FLOORS. None for the first two frames."""
        tenths = max(frame.step_s / PERIOD_S, 0.3)
        motion, last = self._meter.step(frame.gray, tenths), self._last
        self._last = motion
        if motion is None or last is None:
            return None
        logarithms: Array = np.log1p(np.maximum(_cues(motion, last), 0) / _FLOORS).astype(np.float32)
        return logarithms


def _cues(motion: Motion, last: Motion) -> Array:
    trust = motion.trust / motion.trust.sum()
    ahead = trust * _AHEAD / (trust @ _AHEAD)
    (pan, tilt, roll, zoom), stray = camera_part(motion.flow, trust)
    # The same flow, only faster or slower, is a fault of the clock: a jolt is what remains.
    pace = np.clip((motion.flow * last.flow).sum(0) @ trust / ((last.flow**2).sum(0) @ trust + 1e-6), *_TIMING)
    jolt, stray_jolt = camera_part(motion.flow - pace * last.flow, trust)
    across, down = (axis.reshape(CELLS[::-1]) for axis in motion.flow)
    spreading = np.minimum(*(cv2.blur(np.gradient(f, axis=a), (5, 5)) for f, a in ((across, 1), (down, 0)))).ravel()
    inwards = cv2.blur((-(motion.flow[0] - pan) * np.tanh(4 * X)).reshape(CELLS[::-1]), (3, 3)).ravel()
    detail = (motion.detail + last.detail) / 2 + 0.5
    return np.array(
        [
            *np.abs([pan, tilt, roll]),
            zoom,
            -zoom,
            *np.abs(jolt[:3]),
            -jolt[3],
            np.hypot(*motion.flow) @ trust,
            stray @ trust,
            stray_jolt @ trust,
            stray @ ahead,
            stray_jolt @ ahead,
            (inwards * _AHEAD).max(),
            (spreading * _AHEAD).max(),
            motion.change.sum() / detail.sum(),
            motion.unexplained.sum() / detail.sum(),
            motion.unexplained @ _AHEAD / (detail @ _AHEAD),
            1 - motion.detail.sum() / (last.detail.sum() + 1e-6),
            motion.intrusion.mean(),
            _peak(motion.intrusion, _AHEAD),
            _peak(motion.intrusion, _NEAR),
            _peak(stray_jolt, _NEAR),
            _peak(stray, _NEAR),
            _peak(np.abs(np.log((motion.detail + 1) / (last.detail + 1))), _NEAR),
            *(np.mean(motion.intrusion > levels) for levels in _INTRUDED),
        ]
    )


def _peak(cells: Array, region: Array) -> float:
    """Over patches as large as a person close by."""
    return float((cv2.blur(cells.astype(np.float32).reshape(CELLS[::-1]), (3, 4)).ravel() * region).max())

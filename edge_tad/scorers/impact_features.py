"""The signs that a dashcam's own vehicle has crashed: a jolt, something that came close, and what follows.

Lengths are pixels of the optical flow's picture, speeds are for a tenth of a second, and brightness is in grey levels.
"""

from collections import deque
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from edge_tad.arrays import Array, gradient_matrix
from edge_tad.perception.boxes import VEHICLE, centres, sizes
from edge_tad.perception.camera_motion import CELLS, Motion, X, Y, camera_part
from edge_tad.perception.scene import Scene
from edge_tad.perception.tracker import ACROSS, SEEN, growth_rates
from edge_tad.scorers.heads import Candidates, LinearHead
from edge_tad.video.pictures import HEIGHT, WIDTH

# Each cue with its floor: a value under that is noise, and the logarithm should not magnify it.
_FLOORS = {
    # The camera's own motion, and its change.
    "pan": 0.2,
    "tilt": 0.2,
    "roll": 0.15,
    "advance": 0.2,
    "retreat": 0.2,
    "pan_jolt": 0.15,
    "tilt_jolt": 0.15,
    "roll_jolt": 0.15,
    "braking": 0.15,
    # The flow that it leaves.
    "stray_flow": 0.1,
    "stray_jolt": 0.1,
    "stray_flow_ahead": 0.2,
    "local_jolt": 0.3,
    "local_stray": 0.3,
    "looming": 0.1,
    # What most of the picture does, which nothing in front of the lens can sway.
    "speed": 0.2,
    "speed_mostly": 0.1,
    "travel": 0.1,
    "jolt_everywhere": 0.05,
    "jolt_mostly": 0.05,
    # Change that the flow does not explain. A bridge's is in the sky, and a crash's on the road.
    "change": 0.05,
    "unexplained": 0.05,
    "unexplained_ahead": 0.05,
    "intrusion_ahead": 2.0,
    "intrusion_everywhere": 0.5,
    "intrusion_of_the_sky": 1.0,
    "intrusion_of_the_road": 1.0,
    "intruded_area": 0.005,
    # Whether what came in has detail. Something at the lens itself is out of focus.
    "blurring": 0.03,
    "blanked_area": 0.01,
    "detailed_area": 0.01,
    "intruder_detail": 1.0,
    "textured_area": 0.1,
    # The nearest road users, in heights of the picture.
    "height_ahead": 0.1,
    "height_near": 0.1,
    "rider_or_person_near": 0.1,
    "looming_ahead": 0.05,
    "looming_near": 0.05,
    "cutting_in": 0.02,
}
_CUES = tuple(_FLOORS)
_FLOOR_VALUES = np.array(list(_FLOORS.values()))
# The first stage compares each cue with its own past, over two spans of time, and takes its level too.
IMPACT_FEATURES = tuple(f"{cue}_{view}" for view in ("rise", "surge", "level") for cue in _CUES)
_PACE_CUES = ("advance", "travel", "change")
_NEARNESS_CUES = _CUES[_CUES.index("height_ahead") :]
# The first stage sums its cues, so a crowd that crosses close by can pass it with no jolt at all.
_AT_IMPACT_CUES = (
    *("height_ahead", "height_near", "looming_ahead", "looming_near"),
    *("jolt_everywhere", "jolt_mostly", "tilt_jolt", "local_jolt"),
)
AFTERMATH_FEATURES = (
    "impact",
    "waited",
    "unconfirmed",
    *(f"{cue}_{view}" for view in ("since", "afterwards") for cue in _PACE_CUES),
    *(f"{cue}_at_impact" for cue in _AT_IMPACT_CUES),
    "threat_at_impact",
)
_HELD_BACK = AFTERMATH_FEATURES.index("unconfirmed")

_AHEAD = np.exp(-((X / 0.55) ** 2) - ((Y - 0.1) / 0.4) ** 2)  # where the vehicle is going
_NEAR = np.exp(-((X / 1.1) ** 2) - ((Y - 0.15) / 0.4) ** 2)  # and what passes the bonnet's corners
_SKY = Y < -0.2
_ROAD = (Y >= -0.2) & (Y < 0.2)
_SIDES = np.abs(X) > 0.5
_GRADIENT_ACROSS = gradient_matrix(CELLS[0]).T
_GRADIENT_DOWN = gradient_matrix(CELLS[1])
_INTRUDED = 12  # grey levels, in a cell that something came into
_TEXTURED = 1.5  # grey levels of detail, in a cell that shows anything
_USUAL_DETAIL_RATE = 0.08
_PACE_RANGE = (0.6, 1.67)  # what repeated frames and rounded timestamps can do to the length of a step
_MEAN_RATES = np.array([0.5, 0.25, 0.1, 0.04])[:, None]  # of four running means: a fifth of a second to 2.5 s
_WARM_UP_FRAMES = 6
_PACE = [_CUES.index(cue) for cue in _PACE_CUES]
_AT_IMPACT = [_CUES.index(cue) for cue in _AT_IMPACT_CUES]
_NO_BOX = np.full(4, np.nan, np.float32)

_CALM_IMPACT = -4.0  # the first stage's strength in ordinary driving. Anything above it is a candidate
_SMOOTHING = 0.5
_FOLLOWED_FRAMES = 25
_CONFIRMING_S = 1.5
_DARK_TO_LIT = (0.1, 0.25)  # shares of the picture that are textured
_MOST_SLOWING = 1.0  # of a pace's logarithm. Every stop at a light goes beyond it, so more says nothing more
_FRAMES_BEFORE = 8  # from an impact back to how the vehicle drove before it
_NEARNESS_FRAMES = (11, 3)  # before and after an impact, in which what was hit may show
_LAG_S = 0.3  # of the running means and the smoothing together


@dataclass(frozen=True)
class ImpactCues:
    """One frame's cues, each as a logarithm."""

    time_s: float
    row: Array  # of IMPACT_FEATURES
    now: Array
    lately: Array
    nearest_xyxy: Array  # the road user that looms largest; NaN if there is none
    threat: float  # how plainly any road user is on a collision course

    @property
    def speed(self) -> float:
        """How fast most of the picture moves: near 0 for a vehicle that stands, and about 2 in town traffic."""
        return float(self.lately[_CUES.index("speed_mostly")])

    @cached_property
    def lit(self) -> float:
        """From 0 to 1. A nearly black picture cannot show that the vehicle has stopped."""
        area = np.expm1(self.lately[_CUES.index("textured_area")]) * _FLOORS["textured_area"]
        return float(np.interp(area, _DARK_TO_LIT, (0, 1)))


class ImpactFeatures:
    def __init__(self) -> None:
        self._last: Motion | None = None
        self._usual_detail = np.zeros(X.size)
        self._means = np.zeros((len(_MEAN_RATES), len(_CUES)))
        self._frames = 0

    def step(self, scene: Scene, threat: float) -> ImpactCues | None:
        """None while there is no past to stand out from."""
        motion = scene.motion
        last, self._last = self._last, motion
        if motion is None or last is None:
            return None
        usual = self._usual_detail if self._frames else motion.detail
        self._frames += 1
        self._usual_detail = usual + max(_USUAL_DETAIL_RATE, 1 / self._frames) * (motion.detail - usual)
        nearness, nearest = _nearness_cues(scene.tracks)
        cues = _flow_cues(motion, last) | _wide_cues(motion, last) | _change_cues(motion, last, usual) | nearness
        values = np.log1p(np.maximum([cues[name] for name in _CUES], 0) / _FLOOR_VALUES)
        self._means = self._means + np.maximum(_MEAN_RATES, 1 / self._frames) * (values - self._means)
        if self._frames <= _WARM_UP_FRAMES:
            return None
        now, lately, before, long_before = self._means
        row = np.concatenate([lately - long_before, now - before, lately], dtype=np.float32)
        return ImpactCues(scene.frame.time_s, row, now, lately, nearest, threat)


class Aftermath:
    """The second stage's features: it follows the strongest impact of the last seconds. Does the vehicle drive on?"""

    def __init__(self, first_stage: LinearHead) -> None:
        self._first_stage = first_stage
        self._cues: deque[ImpactCues] = deque(maxlen=_FOLLOWED_FRAMES + _NEARNESS_FRAMES[0])
        self._impacts: deque[float] = deque(maxlen=_FOLLOWED_FRAMES)

    def step(self, cues: ImpactCues) -> Candidates:
        """There is always one candidate, however weak."""
        impact = float(self._first_stage.weigh(cues.row))
        last = self._impacts[-1] if self._impacts else _CALM_IMPACT
        self._impacts.append(last + _SMOOTHING * (impact - last))
        self._cues.append(cues)
        history = list(self._cues)
        strongest = max(self._impacts)
        peak = len(history) - len(self._impacts) + self._impacts.index(strongest)
        before = history[max(peak - _FRAMES_BEFORE, 0)]
        waited = min((cues.time_s - history[peak].time_s) / _CONFIRMING_S, 1) * max(before.lit, cues.lit)
        around = history[max(peak - _NEARNESS_FRAMES[0], 0) : peak + _NEARNESS_FRAMES[1] + 1]
        at_impact = np.array([[*each.now[_AT_IMPACT].tolist(), each.threat] for each in around])
        since = ((cues.now - before.lately)[_PACE] * waited).clip(-_MOST_SLOWING, _MOST_SLOWING)
        row = np.concatenate([[strongest, waited, 1 - waited], since, cues.now[_PACE] * waited, at_impact.max(axis=0)])
        box = around[int(at_impact[:, _AT_IMPACT_CUES.index("height_near")].argmax())].nearest_xyxy
        onsets_s = np.array([history[peak].time_s - _LAG_S])
        return Candidates(row[None].astype(np.float32), box[None], onsets_s, waiting=_HELD_BACK)


def _flow_cues(motion: Motion, last: Motion) -> dict[str, float]:
    trust = motion.trust / motion.trust.sum()
    ahead = trust * _AHEAD / (trust @ _AHEAD)
    pan, tilt, roll, zoom = motion.camera
    # The same flow, only faster or slower, is a fault of the clock: a jolt is what remains.
    pace = np.clip((motion.flow * last.flow).sum(0) @ trust / ((last.flow**2).sum(0) @ trust + 1e-6), *_PACE_RANGE)
    (pan_jolt, tilt_jolt, roll_jolt, zoom_jolt), stray_jolt = camera_part(motion.flow - pace * last.flow, trust)
    across, down = (axis.reshape(CELLS[::-1]) for axis in motion.flow)
    spreading = np.minimum(cv2.blur(across @ _GRADIENT_ACROSS, (5, 5)), cv2.blur(_GRADIENT_DOWN @ down, (5, 5)))
    return {
        "pan": abs(pan),
        "tilt": abs(tilt),
        "roll": abs(roll),
        "advance": zoom,
        "retreat": -zoom,
        "pan_jolt": abs(pan_jolt),
        "tilt_jolt": abs(tilt_jolt),
        "roll_jolt": abs(roll_jolt),
        "braking": -zoom_jolt,
        "speed": np.hypot(*motion.flow) @ trust,
        "stray_flow": motion.stray @ trust,
        "stray_jolt": stray_jolt @ trust,
        "stray_flow_ahead": motion.stray @ ahead,
        "local_jolt": _peak(stray_jolt, _NEAR),
        "local_stray": _peak(motion.stray, _NEAR),
        "looming": (spreading.ravel() * _AHEAD).max(),
    }


def _wide_cues(motion: Motion, last: Motion) -> dict[str, float]:
    trust = np.minimum(motion.trust, last.trust)
    jolts = np.hypot(*(motion.flow - last.flow))
    speeds = np.hypot(*motion.flow)
    return {
        "jolt_everywhere": _quantile(jolts, trust, 0.15),
        "jolt_mostly": _quantile(jolts, trust, 0.4),
        "intrusion_everywhere": _quantile(motion.intrusion, trust, 0.2),
        "speed_mostly": _quantile(speeds, trust, 0.3),
        "travel": _quantile(motion.stray[_SIDES], trust[_SIDES], 0.6),
    }


def _change_cues(motion: Motion, last: Motion, usual_detail: Array) -> dict[str, float]:
    detail = (motion.detail + last.detail) / 2 + 0.5
    intruded = motion.intrusion > _INTRUDED
    return {
        "change": motion.change.sum() / detail.sum(),
        "unexplained": motion.unexplained.sum() / detail.sum(),
        "unexplained_ahead": motion.unexplained @ _AHEAD / (detail @ _AHEAD),
        "intrusion_ahead": _peak(motion.intrusion, _AHEAD),
        "intrusion_of_the_sky": motion.intrusion[_SKY].mean(),
        "intrusion_of_the_road": motion.intrusion[_ROAD].mean(),
        "intruded_area": intruded.mean(),
        "blurring": 1 - motion.detail.sum() / (last.detail.sum() + 1e-6),
        "blanked_area": ((motion.detail < 0.35 * usual_detail) & (usual_detail > 2)).mean(),
        "detailed_area": (motion.detail > 2 * usual_detail + 1).mean(),
        "intruder_detail": motion.detail[intruded].sum() / (intruded.sum() + 3),
        "textured_area": (motion.detail > _TEXTURED).mean(),
    }


def _nearness_cues(tracks: Array) -> tuple[dict[str, float], Array]:
    """The cues, and the box of the road user that looms largest."""
    boxes = tracks["box"]
    is_bonnet = (boxes[:, 2] - boxes[:, 0] > 0.78 * WIDTH) & (boxes[:, 1] > 0.66 * HEIGHT)
    tracks = tracks[(tracks["age"] >= 2) & (tracks["past"][:, :4, SEEN].mean(axis=1) > 0.15) & ~is_bonnet]
    if not len(tracks):
        return dict.fromkeys(_NEARNESS_CUES, 0.0), _NO_BOX
    boxes = tracks["box"]
    heights = (boxes[:, 3] - boxes[:, 1]) / HEIGHT
    aside = np.maximum(np.maximum(boxes[:, 0] - WIDTH / 2, WIDTH / 2 - boxes[:, 2]), 0) / (WIDTH / 2)
    ahead = heights * np.exp(-((aside / 0.25) ** 2))
    near = heights * np.exp(-((aside / 0.8) ** 2))
    growth = np.maximum(growth_rates(tracks, frames=3), 0)
    inwards = -tracks["past"][:, :3, ACROSS].mean(axis=1) * np.tanh(8 * (centres(boxes)[:, 0] / WIDTH - 0.5))
    cues = {
        "height_ahead": ahead.max(),
        "height_near": near.max(),
        "rider_or_person_near": (near * (1 - tracks["kinds"][:, VEHICLE])).max(),
        "looming_ahead": (growth * ahead).max(),
        "looming_near": (growth * near).max(),
        "cutting_in": (inwards * sizes(boxes) / HEIGHT * near).max(),
    }
    return cues, boxes[near.argmax()]


def _quantile(values: Array, weights: Array, share: float) -> float:
    order = values.argsort()
    below = weights[order].cumsum()
    return float(values[order[below.searchsorted(share * below[-1])]])


def _peak(cells: Array, region: Array) -> float:
    """Over patches as large as a person close by."""
    return float((cv2.blur(cells.astype(np.float32).reshape(CELLS[::-1]), (3, 4)).ravel() * region).max())

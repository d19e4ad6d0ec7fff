"""The linear classifiers of the built-in detectors, and the scale on which they take their features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from edge_tad.arrays import Array
from edge_tad.inference.bundles import Bundle
from edge_tad.inference.manifest import Head
from edge_tad.scorers.contract import ScorerOutput
from edge_tad.video.frames import Frame
from edge_tad.video.pictures import HEIGHT, WIDTH

CALM = -12.0  # the strength of a frame with no candidate
# The clips are too short to teach these, or too few show a queue. So their weights are set, and every fit holds them.
HELD_FEATURES = {"usual_stop": 2.0, "waiting_nearby": 1.5, "unconfirmed": -4.5, "not_yet_standing": -3.5}


@dataclass(frozen=True)
class Range:
    """Under `floor` a measurement is noise, and past `ceiling` more says nothing more."""

    floor: float
    ceiling: float
    against: bool = False  # more of it makes a crash less likely


class FeatureScale:
    """Puts named measurements on a logarithmic scale from -0.5 to 0.5, on which more always speaks for a crash.

    Physics thus gives every weight its sign. A few dozen crashes can set the weights, but would get signs wrong.
    """

    def __init__(self, ranges: Mapping[str, Range]) -> None:
        self.names = tuple(ranges)
        self._floors = np.array([each.floor for each in ranges.values()])
        self._ceilings = np.array([each.ceiling for each in ranges.values()])
        self._signs = np.array([-1 if each.against else 1 for each in ranges.values()])

    def rows(self, measured: Mapping[str, Array]) -> Array:
        values = np.column_stack([measured[name] for name in self.names]).clip(self._floors, self._ceilings)
        shares = np.log(values / self._floors) / np.log(self._ceilings / self._floors)
        return ((shares - 0.5) * self._signs).astype(np.float32)


@dataclass(frozen=True)
class Candidates:
    """What the first stage proposes in one frame."""

    rows: Array  # (n, features)
    boxes_xyxy: Array  # (n, 4), on the canvas; NaN where no road user was seen
    onsets_s: Array  # (n,)
    label: str = "collision"
    waiting: int | None = None  # the feature that holds them back until what follows is seen, unless they are violent

    def only(self, chosen: Array) -> "Candidates":
        return replace(self, rows=self.rows[chosen], boxes_xyxy=self.boxes_xyxy[chosen], onsets_s=self.onsets_s[chosen])

    @property
    def is_waiting(self) -> bool:
        return self.waiting is not None and bool(self.rows[:, self.waiting].any())

    def settled(self) -> "Candidates":
        """For when no more video will come: they are no longer held back."""
        if not self.is_waiting:
            return self
        rows = self.rows.copy()
        rows[:, self.waiting] = 0
        return replace(self, rows=rows)


@dataclass(frozen=True)
class LinearHead:
    weights: Array
    bias: float

    @classmethod
    def load(cls, bundle: Bundle, name: str, features: Sequence[str]) -> "LinearHead":
        if (stored := bundle.manifest.heads.get(name)) is None:
            raise bundle.error(f"it has no head named {name}")
        if unknown := stored.weights.keys() - set(features):
            raise bundle.error(f"it needs the feature {min(unknown)!r}, which this release lacks: upgrade edge-tad")
        return cls(np.array([stored.weights.get(feature, 0.0) for feature in features]), stored.bias)

    def weigh(self, rows: Array) -> Array:
        return rows @ self.weights + self.bias

    def stored(self, features: Sequence[str]) -> Head:
        return Head(dict(zip(features, self.weights.round(5).tolist(), strict=True)), round(float(self.bias), 5))


def strongest(heads: Mapping[str, LinearHead], candidates: Mapping[str, Candidates], frame: Frame) -> ScorerOutput:
    """The second stage: weighs the candidates that are proposed to each head, and tells of the strongest."""
    rows = {name: proposed.rows for name, proposed in candidates.items() if len(proposed.rows)}
    output = ScorerOutput(CALM, frame.time_s, rows=rows)
    for name in rows:
        proposed = candidates[name]
        strengths = heads[name].weigh(proposed.rows)
        best = strengths.argmax()
        if strengths[best] > output.strength:
            box = proposed.boxes_xyxy[best]
            output = ScorerOutput(
                float(strengths[best]),
                float(proposed.onsets_s[best]),
                None if np.isnan(box[0]) else frame.in_picture(box),
                proposed.label,
                heat=partial(_painted, proposed.boxes_xyxy, strengths),
                rows=rows,
            )
    if not any(candidates[name].is_waiting for name in rows):
        return output
    return replace(output, if_it_ends=strongest(heads, {name: candidates[name].settled() for name in rows}, frame))


def _painted(boxes_xyxy: Array, strengths: Array) -> Array:
    canvas = np.zeros((HEIGHT, WIDTH), np.float32)
    for index in np.argsort(strengths):
        left, top, right, bottom = np.maximum(boxes_xyxy[index], 0).round().astype(int)
        canvas[top:bottom, left:right] = np.exp(strengths[index] / 2)
    return canvas

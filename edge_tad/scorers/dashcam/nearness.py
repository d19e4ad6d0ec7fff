"""How large the nearest vehicle and the nearest person loom. The road-user network sees them at half the canvas."""

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.backends.contract import Runner
from edge_tad.scorers.dashcam.motion import CELLS, SIZE

NAMES = ("vehicle_ahead", "vehicle_near", "person_ahead", "person_near")
_SURE = 0.3  # the network's score for a road user that is surely there
_FLOOR = 0.08  # of the picture's height
_ACROSS = np.linspace(-1, 1, CELLS[0])
_REGIONS = np.exp(-((_ACROSS / np.array([[0.4], [1.0]])) ** 2))[
    :, None
]  # the path ahead, and all that is before the bonnet


def planes_of(gray: Array) -> Array:
    """The same picture three times: a moving camera has no background to compare with."""
    return np.stack([cv2.resize(gray, SIZE, interpolation=cv2.INTER_AREA)] * 3)[None]


def nearness(runner: Runner, gray: Array) -> Array:
    """Logarithms, in the order of NAMES."""
    cells = runner.run(planes_of(gray))[0][0]
    sure = np.minimum(1 / (1 + np.exp(-cells[:2])) / _SURE, 1) ** 2
    heights = np.exp(np.minimum(cells[[3, 5]], 3)).sum(axis=0) / CELLS[1]
    return np.log(((sure * heights)[:, None] * _REGIONS).max(axis=(2, 3)).ravel() + _FLOOR)

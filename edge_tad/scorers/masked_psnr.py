"""The error of a predicted frame, over the boxes of road users."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edge_tad.arrays import Array

HIGHEST_DB = 60.0  # for identical frames, and for a mask with nothing in it


@dataclass(frozen=True)
class SquaredError:
    total: float  # grey levels squared, over all three channels
    count: int  # of the values summed

    @property
    def psnr_db(self) -> float:
        return self.spread_over(self.count)

    def spread_over(self, count: int) -> float:
        """The PSNR if the same error were shared among `count` values, as when the rest of the frame is zeroed."""
        return min(10 * math.log10(255**2 * count / self.total), HIGHEST_DB) if self.total else HIGHEST_DB


def masked_error(predicted: Array, true: Array, boxes_xyxy: Array) -> tuple[SquaredError, list[SquaredError]]:
    """Over all the boxes, each pixel once, and over each box. Boxes are whole pixels, with the far edges left out."""
    squares = np.square(cv2.subtract(predicted, true, dtype=cv2.CV_32F))
    mask, each = np.zeros(true.shape[:2], bool), []
    for left, top, right, bottom in np.maximum(boxes_xyxy, 0).tolist():
        mask[top:bottom, left:right] = True
        each.append(_summed(squares[top:bottom, left:right]))
    return _summed(squares[mask]), each


def _summed(squares: Array) -> SquaredError:
    return SquaredError(float(squares.sum(dtype=np.float64)), squares.size)

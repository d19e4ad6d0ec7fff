"""The frame that scorers see: upright, without black bars, grey, and always the same size."""

from dataclasses import dataclass

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.events import Box
from edge_tad.video.picture import Picture

# Every picture is squashed to this canvas, so neither its size nor its aspect can sway a score.
WIDTH, HEIGHT = 384, 256

_FULL_RANGE = np.clip((np.arange(256) - 16) * 255 / 219 + 0.5, 0, 255).astype(np.uint8)
_BAR_MEAN, _BAR_PEAK = 3, 40  # grey levels of a black bar; compression rings beside the picture's edge
_BESIDE_BAR = 8
_THINNEST_BAR, _THICKEST_BAR = 0.02, 0.36  # of the side; an upright phone video inside 16:9 has 0.34


@dataclass(frozen=True)
class Frame:
    gray: Array  # uint8 (HEIGHT, WIDTH), 0..255, owned by the frame
    time_s: float
    bars: tuple[float, float]  # cut from each side and from the top and bottom, as fractions of the upright picture
    picture: Picture  # may be the caller's buffer: read it during the update only

    def colour(self, width: int, height: int) -> Array:
        """The same view in BGR, at its true aspect, as large as fits in `width` x `height`."""
        stored, turned = self.picture.bgr(), self.picture.quarter_turns % 2
        aspect = (stored.shape[1] * self.picture.pixel_aspect / stored.shape[0]) ** (-1 if turned else 1)
        aspect *= (1 - 2 * self.bars[0]) / (1 - 2 * self.bars[1])
        size = max(1, min(width, round(height * aspect))), max(1, min(height, round(width / aspect)))
        upright = _shrink_upright(stored, self.picture.quarter_turns, *size)
        return cv2.resize(_without_bars(upright, self.bars), size)

    def whole_rgb(self) -> Array:
        """The same view in RGB, at the picture's own resolution."""
        upright = np.rot90(self.picture.bgr(), self.picture.quarter_turns)
        return cv2.cvtColor(_without_bars(upright, self.bars), cv2.COLOR_BGR2RGB)

    def squashed_rgb(self, side: int) -> Array:
        """The same view in RGB, as a square."""
        upright = _shrink_upright(self.picture.bgr(), self.picture.quarter_turns, side, side)
        return cv2.cvtColor(cv2.resize(_without_bars(upright, self.bars), (side, side)), cv2.COLOR_BGR2RGB)

    def in_picture(self, box_xyxy: Array) -> Box:
        """A box in canvas pixels, as fractions of the whole upright picture."""
        bars = np.tile(self.bars, 2)
        fractions = bars + np.clip(box_xyxy / [WIDTH, HEIGHT, WIDTH, HEIGHT], 0, 1) * (1 - 2 * bars)
        left, top, right, bottom = (round(float(value), 4) for value in fractions)
        return left, top, right, bottom


class Framer:
    """Turns one camera's pictures into frames. It finds black bars once, and gives up any that light up later."""

    def __init__(self) -> None:
        self._bars = (0.0, 0.0)
        self._shape: tuple[int, ...] | None = None

    def frame(self, picture: Picture, time_s: float) -> Frame:
        upright, studio_range = shrunk_luma(picture)
        if upright.shape != self._shape:
            self._bars, self._shape = (0.5, 0.5), upright.shape
        black = 16 if studio_range else 0
        if any(self._bars):
            self._bars = _bar(upright, 0, self._bars[0], black), _bar(upright, 1, self._bars[1], black)
        # A picture that is black all over shows nothing about its bars, so they are sought again in the next.
        bars = (0.0, 0.0) if max(self._bars) > _THICKEST_BAR else self._bars
        gray = cv2.resize(_without_bars(upright, bars), (WIDTH, HEIGHT))
        return Frame(cv2.LUT(gray, _FULL_RANGE) if studio_range else gray, time_s, bars, picture)


def shrunk_luma(picture: Picture) -> tuple[Array, bool]:
    """Like `Picture.luma`, but upright and under twice the canvas."""
    luma, studio_range = picture.luma()
    return _shrink_upright(luma, picture.quarter_turns, WIDTH, HEIGHT), studio_range


def _shrink_upright(image: Array, quarter_turns: int, width: int, height: int) -> Array:
    """Halves each axis until it is under twice its target: an average like INTER_AREA's, at a tenth of the cost."""
    if quarter_turns % 2:
        width, height = height, width
    while True:
        rows, columns = image.shape[:2]
        across, down = 1 + (columns >= 2 * width), 1 + (rows >= 2 * height)
        if across == down == 1:
            return np.ascontiguousarray(np.rot90(image, quarter_turns)) if quarter_turns else image
        image = cv2.resize(image[: rows - rows % down, : columns - columns % across], (columns // across, rows // down))


def _bar(image: Array, axis: int, at_most: float, black: int) -> float:
    """How much of `image` is black at both ends: across it for axis 0, down it for axis 1."""
    lines = image if axis else image.T
    most = round(at_most * len(lines))
    if most == 0:
        return 0.0
    ends = np.concatenate([lines[:most, ::4], lines[: -most - 1 : -1, ::4]], axis=1)
    lit = np.flatnonzero((ends.mean(axis=1) > black + _BAR_MEAN) | (ends.max(axis=1) > black + _BAR_PEAK))
    # Ringing flickers on a bar's last lines, and a new crop would restart the frame history each time.
    if lit.size == 0 or lit[0] >= most - 3:
        return at_most
    bar = int(lit[0]) / len(lines)
    sharp_edge = ends[lit[0] + 2].mean() > black + _BESIDE_BAR  # a night sky fades in; a picture starts at once
    return bar if bar >= _THINNEST_BAR and sharp_edge else 0.0


def _without_bars(image: Array, bars: tuple[float, float]) -> Array:
    rows, columns = image.shape[:2]
    left, top = round(bars[0] * columns), round(bars[1] * rows)
    return image[top : rows - top, left : columns - left]

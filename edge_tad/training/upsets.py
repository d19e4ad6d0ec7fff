"""Things that upset a camera's picture and are no accident, drawn over normal video."""

from collections.abc import Callable

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.video.canvas import HEIGHT, WIDTH

# Takes a grey canvas and the seconds since the upset began.
Upset = Callable[[Array, float], Array]
_DOWN, _ACROSS = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)


def infrared(random: np.random.Generator) -> Upset:
    """The filter swings out, a lamp lights the middle, things change their greys, and the exposure hunts."""
    lamp = 1.15 - random.uniform(0, 0.5) * ((_ACROSS / WIDTH - 0.5) ** 2 + (_DOWN / HEIGHT - 0.6) ** 2) * 2
    levels = np.interp(np.arange(256), np.linspace(0, 255, 5), np.linspace(20, 235, 5) + random.normal(0, 22, 5))
    overshoot, settling_s, blur = random.uniform(-0.8, 0.9), random.uniform(0.15, 0.6), random.uniform(0.3, 1.2)

    def upset(gray: Array, since_s: float) -> Array:
        lit = (
            cv2.LUT(cv2.GaussianBlur(gray, (5, 5), blur), levels)
            * lamp
            * (1 + overshoot * np.exp(-since_s / settling_s))
        )
        return lit.clip(0, 255).astype(np.uint8)

    return upset


def close_object(random: np.random.Generator) -> Upset:
    """An insect, a bird or a leaf, too near to be in focus. It crosses, or it comes in, lingers and leaves."""
    radii, tone = random.uniform(25, 90, 2), random.choice([random.uniform(10, 70), random.uniform(170, 245)])
    angle, length_s, lingers = random.uniform(0, 2 * np.pi), random.uniform(0.5, 3), random.random() < 0.5
    middle, softness = random.uniform(0.25, 0.75, 2) * [WIDTH, HEIGHT], random.uniform(0.08, 0.5)
    skin = cv2.resize(random.normal(tone, 14, (12, 18)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)

    def upset(gray: Array, since_s: float) -> Array:
        if (along := 2 * since_s / length_s - 1) > 1:
            return gray
        x, y = middle + WIDTH * (along**4 if lingers else along) * np.array([np.cos(angle), np.sin(angle)])
        cover = np.clip((1 - np.hypot((_ACROSS - x) / radii[0], (_DOWN - y) / radii[1])) / softness, 0, 1)
        return (gray + cover * (np.roll(skin, (int(y), int(x)), (0, 1)) - gray)).clip(0, 255).astype(np.uint8)

    return upset


def wind(random: np.random.Generator) -> Upset:
    """A gust, which swings the camera by up to 2 % of its view."""
    reach, hertz = random.uniform([1, 1, 0], [7, 5, 0.5]), random.uniform(0.6, 2.5, 3)
    return _swung(lambda since_s: reach * np.sin(2 * np.pi * hertz * since_s) * np.sin(np.pi * min(since_s / 4, 1)))


def pothole(random: np.random.Generator) -> Upset:
    """The vehicle pitches and rolls on its springs."""
    reach, hertz = random.uniform([-1, 2, -0.7], [1, 7, 0.7]), random.uniform(1.3, 2.5)
    return _swung(lambda since_s: reach * np.sin(2 * np.pi * hertz * since_s) * np.exp(-since_s / 0.5))


def _swung(offset: Callable[[float], Array]) -> Upset:
    def upset(gray: Array, since_s: float) -> Array:
        across, down, degrees = offset(since_s)
        moved = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), degrees, 1) + np.array([[0, 0, across], [0, 0, down]])
        return cv2.warpAffine(gray, moved, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REPLICATE)

    return upset


UPSETS = {"infrared": infrared, "close object": close_object, "wind": wind, "pothole": pothole}
EVERY_S = 5.0


def recurring(kind: str, random: np.random.Generator) -> Upset:
    """A new one every few seconds of a take. Infrared switches on and off by turns."""
    first_s, drawn = random.uniform(1.5, 3.5), dict[int, Upset]()

    def upset(gray: Array, time_s: float) -> Array:
        turn, since_s = divmod(time_s - first_s, EVERY_S)
        if turn < 0 or (kind == "infrared" and turn % 2):
            return gray
        if int(turn) not in drawn:
            drawn[int(turn)] = UPSETS[kind](random)
        return drawn[int(turn)](gray, since_s)

    return upset

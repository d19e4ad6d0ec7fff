"""Replays a clip as other cameras might have recorded it, so that no classifier can learn the camera.

Crash clips tend to be blurry, shaky and full of repeated frames, and normal clips do not, so both kinds get the same
augmentations. Normal clips also get hard negatives: things that disturb the picture and are no accident.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from edge_tad.apps.evaluation.datasets import Clip
from edge_tad.arrays import Array
from edge_tad.video.clock import PERIOD_S
from edge_tad.video.frames import Preprocessor
from edge_tad.video.pictures import HEIGHT, WIDTH, ArrayPicture, TimedFrame
from edge_tad.video.video_file import VideoFile

# Takes a grey canvas and the seconds since it began.
HardNegative = Callable[[Array, float], Array]
_DOWN, _ACROSS = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)


def infrared(random: np.random.Generator) -> HardNegative:
    """The filter swings out, a lamp lights the middle, things change their greys, and the exposure hunts."""
    lamp = 1.15 - random.uniform(0, 0.5) * ((_ACROSS / WIDTH - 0.5) ** 2 + (_DOWN / HEIGHT - 0.6) ** 2) * 2
    levels = np.interp(np.arange(256), np.linspace(0, 255, 5), np.linspace(20, 235, 5) + random.normal(0, 22, 5))
    overshoot = random.uniform(-0.8, 0.9)
    settling_s = random.uniform(0.15, 0.6)
    blur = random.uniform(0.3, 1.2)

    def applied(gray: Array, since_s: float) -> Array:
        lit = (
            cv2.LUT(cv2.GaussianBlur(gray, (5, 5), blur), levels)
            * lamp
            * (1 + overshoot * np.exp(-since_s / settling_s))
        )
        return lit.clip(0, 255).astype(np.uint8)

    return applied


def close_object(random: np.random.Generator) -> HardNegative:
    """An insect, a bird or a leaf, too near to be in focus. It crosses, or it comes in, lingers and leaves."""
    radii = random.uniform(25, 90, 2)
    tone = random.choice([random.uniform(10, 70), random.uniform(170, 245)])
    angle = random.uniform(0, 2 * np.pi)
    length_s = random.uniform(0.5, 3)
    lingers = random.random() < 0.5
    middle = random.uniform(0.25, 0.75, 2) * [WIDTH, HEIGHT]
    softness = random.uniform(0.08, 0.5)
    skin = cv2.resize(random.normal(tone, 14, (12, 18)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)

    def applied(gray: Array, since_s: float) -> Array:
        if (along := 2 * since_s / length_s - 1) > 1:
            return gray
        x, y = middle + WIDTH * (along**4 if lingers else along) * np.array([np.cos(angle), np.sin(angle)])
        cover = np.clip((1 - np.hypot((_ACROSS - x) / radii[0], (_DOWN - y) / radii[1])) / softness, 0, 1)
        return (gray + cover * (np.roll(skin, (int(y), int(x)), (0, 1)) - gray)).clip(0, 255).astype(np.uint8)

    return applied


def wiper(random: np.random.Generator) -> HardNegative:
    """A dark blade sweeps there and back a few times, and blurs as it moves."""
    pivot = random.uniform([0.1, 1.05], [0.9, 1.4]) * [WIDTH, HEIGHT]
    side = random.choice([-1, 1])
    period_s = random.uniform(0.9, 1.6)
    sweeps = random.integers(1, 4)
    half_width = random.uniform(3, 14)
    tone = random.uniform(5, 50)

    def applied(gray: Array, since_s: float) -> Array:
        if (turns := since_s / period_s) > sweeps:
            return gray
        angle = 1 - np.cos(2 * np.pi * turns)
        off_blade = np.abs(side * (_ACROSS - pivot[0]) * np.sin(angle) + (_DOWN - pivot[1]) * np.cos(angle))
        blur = 2 + 10 * abs(np.sin(2 * np.pi * turns))
        return (gray + np.clip((half_width - off_blade) / blur + 0.5, 0, 1) * (tone - gray)).astype(np.uint8)

    return applied


def wind(random: np.random.Generator) -> HardNegative:
    """A gust, which swings the camera by up to 2 % of its view."""
    reach = random.uniform([1, 1, 0], [7, 5, 0.5])
    hertz = random.uniform(0.6, 2.5, 3)
    return _swung(lambda since_s: reach * np.sin(2 * np.pi * hertz * since_s) * np.sin(np.pi * min(since_s / 4, 1)))


def pothole(random: np.random.Generator) -> HardNegative:
    """The vehicle pitches and rolls on its springs."""
    reach = random.uniform([-1, 2, -0.7], [1, 7, 0.7])
    hertz = random.uniform(1.3, 2.5)
    return _swung(lambda since_s: reach * np.sin(2 * np.pi * hertz * since_s) * np.exp(-since_s / 0.5))


def _swung(offset: Callable[[float], Array]) -> HardNegative:
    def applied(gray: Array, since_s: float) -> Array:
        across, down, degrees = offset(since_s)
        moved = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), degrees, 1) + np.array([[0, 0, across], [0, 0, down]])
        return cv2.warpAffine(gray, moved, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REPLICATE)

    return applied


HARD_NEGATIVES = {"infrared": infrared, "close object": close_object, "wiper": wiper, "wind": wind, "pothole": pothole}
EVERY_S = 5.0


def recurring(kind: str, random: np.random.Generator) -> HardNegative:
    """A new one every few seconds of a take. Infrared switches on and off by turns."""
    first_s = random.uniform(1.5, 3.5)
    drawn = dict[int, HardNegative]()

    def applied(gray: Array, time_s: float) -> Array:
        turn, since_s = divmod(time_s - first_s, EVERY_S)
        if turn < 0 or (kind == "infrared" and turn % 2):
            return gray
        if int(turn) not in drawn:
            drawn[int(turn)] = HARD_NEGATIVES[kind](random)
        return drawn[int(turn)](gray, since_s)

    return applied


@dataclass(frozen=True)
class Augmentation:
    """One replay. Its time `t` shows the clip at `offset_s + t * speed`."""

    speed: float = 1.0
    offset_s: float = 0.0
    mirrored: bool = False
    backwards: bool = False
    window: tuple[float, float, float, float] = (0, 0, 1, 1)  # left, top, width, height, as fractions
    blur: float = 0.0
    gamma: float = 1.0
    contrast: float = 1.0
    haze: float = 0.0  # where less contrast leaves the picture: 0 is night, and 1 is fog
    sway: float = 0.0  # pixels
    source_fps: float | None = None  # a slower camera, whose frames a recorder repeats

    @classmethod
    def drawn(cls, random: np.random.Generator, may_reverse: bool) -> "Augmentation":
        width, height = random.uniform([0.8, 0.72], 1)
        return cls(
            speed=float(np.exp(random.uniform(-0.2, 0.3))),
            offset_s=random.uniform(0, PERIOD_S),
            mirrored=random.random() < 0.5,
            backwards=may_reverse and random.random() < 0.4,
            window=(random.uniform(0, 1 - width), random.uniform(0, 1 - height), width, height),
            blur=random.uniform(0.4, 1.2) * (random.random() < 0.5),
            gamma=float(np.exp(random.uniform(-0.35, 0.35))),
            contrast=random.uniform(0.25, 0.7) if random.random() < 0.25 else 1.0,
            haze=random.choice([0, random.random()]),
            sway=random.uniform(0.5, 2) * (random.random() < 0.25),
            source_fps=random.uniform(12, 25) if random.random() < 0.4 else None,
        )

    def time_of(self, clip_s: float) -> float:
        return (clip_s - self.offset_s) / self.speed


class Footage:
    """A clip's frames in memory."""

    def __init__(self, clip: Clip) -> None:
        video = VideoFile(clip.path)
        preprocessor = Preprocessor()
        pictures = (timed for timed in video.read(sampled_from_ns=None) if isinstance(timed, TimedFrame))
        self.fps = video.fps
        self.frames = [preprocessor.frame(timed.picture, 0).gray for timed in pictures]

    def fit(self, take: Augmentation) -> Augmentation:
        """A clip of 10 frames a second has none to spare for another speed or frame rate."""
        return take if self.fps > 20 else replace(take, speed=1.0, offset_s=0.0, source_fps=None)

    def replay(self, take: Augmentation, hard_negative: HardNegative | None = None) -> Iterator[TimedFrame]:
        for step in range(len(self.frames) * 10):
            time_s = shown_s = step * PERIOD_S
            if take.source_fps:
                shown_s = int(time_s * take.source_fps) / take.source_fps
            index = round((take.offset_s + shown_s * take.speed) * self.fps)
            if index >= len(self.frames):
                return
            gray = graded(framed(self.frames[-1 - index if take.backwards else index], take, time_s), take)
            yield TimedFrame(
                ArrayPicture(hard_negative(gray, time_s) if hard_negative else gray, "gray"), round(time_s * 1e9)
            )


def graded(gray: Array, take: Augmentation) -> Array:
    if take.blur:
        gray = cv2.GaussianBlur(gray, (5, 5), take.blur)
    levels = (np.arange(256) / 255) ** take.gamma * take.contrast + take.haze * (1 - take.contrast)
    return cv2.LUT(gray, (levels * 255).round().astype(np.uint8))


def framed(gray: Array, take: Augmentation, time_s: float) -> Array:
    left, top, width, height = take.window
    if take.mirrored:
        left, width = left + width, -width
    across, down = take.sway * np.sin(time_s * np.array([8, 12]) * take.speed + take.gamma * 50)
    source = np.array([[width, 0, left * (WIDTH - 1) + across], [0, height, top * (HEIGHT - 1) + down]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(gray, source, (WIDTH, HEIGHT), flags=flags, borderMode=cv2.BORDER_REPLICATE)

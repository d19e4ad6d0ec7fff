"""Replays a clip as other cameras might have recorded it, so that no classifier can learn the camera.

Crash clips tend to be blurry, shaky and full of repeated frames, and normal clips do not. Both kinds get the same
alterations.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.evaluation.manifest import Clip
from edge_tad.training.upsets import Upset
from edge_tad.video.canvas import HEIGHT, WIDTH
from edge_tad.video.file import VideoFile
from edge_tad.video.frame import Framer
from edge_tad.video.picture import ArrayPicture
from edge_tad.video.recording import Shot
from edge_tad.video.sampling import PERIOD_S


@dataclass(frozen=True)
class Take:
    """One replay. Its time `t` shows the clip at `offset_s + t * speed`."""

    speed: float = 1.0
    offset_s: float = 0.0
    mirrored: bool = False
    backwards: bool = False
    window: tuple[float, float, float, float] = (0, 0, 1, 1)  # left, top, width, height, as fractions
    blur: float = 0.0
    gamma: float = 1.0
    sway: float = 0.0  # pixels
    source_fps: float | None = None  # a slower camera, whose frames a recorder repeats

    @classmethod
    def drawn(cls, random: np.random.Generator, may_reverse: bool) -> "Take":
        width, height = random.uniform([0.8, 0.72], 1)
        return cls(
            speed=float(np.exp(random.uniform(-0.2, 0.3))),
            offset_s=random.uniform(0, PERIOD_S),
            mirrored=random.random() < 0.5,
            backwards=may_reverse and random.random() < 0.4,
            window=(random.uniform(0, 1 - width), random.uniform(0, 1 - height), width, height),
            blur=random.uniform(0.4, 1.2) * (random.random() < 0.5),
            gamma=float(np.exp(random.uniform(-0.35, 0.35))),
            sway=random.uniform(0.5, 2) * (random.random() < 0.25),
            source_fps=random.uniform(12, 25) if random.random() < 0.4 else None,
        )

    def time_of(self, clip_s: float) -> float:
        return (clip_s - self.offset_s) / self.speed


class Footage:
    """A clip's frames in memory."""

    def __init__(self, clip: Clip) -> None:
        video, framer = VideoFile(clip.path), Framer()
        shots = (shot for shot in video.read(every_picture=True) if isinstance(shot, Shot))
        self.fps = video.fps
        self._frames = [framer.frame(shot.picture, 0).gray for shot in shots]

    def fit(self, take: Take) -> Take:
        """A clip of 10 frames a second has none to spare for another speed or frame rate."""
        return take if self.fps > 20 else replace(take, speed=1.0, offset_s=0.0, source_fps=None)

    def replay(self, take: Take, upset: Upset | None = None) -> Iterator[Shot]:
        levels = ((np.arange(256) / 255) ** take.gamma * 255).round().astype(np.uint8)
        for step in range(len(self._frames) * 10):
            time_s = shown_s = step * PERIOD_S
            if take.source_fps:
                shown_s = int(time_s * take.source_fps) / take.source_fps
            index = round((take.offset_s + shown_s * take.speed) * self.fps)
            if index >= len(self._frames):
                return
            gray = _framed(self._frames[-1 - index if take.backwards else index], take, time_s)
            if take.blur:
                gray = cv2.GaussianBlur(gray, (5, 5), take.blur)
            gray = cv2.LUT(gray, levels)
            yield Shot(ArrayPicture(upset(gray, time_s) if upset else gray, "gray"), round(time_s * 1e9))


def _framed(gray: Array, take: Take, time_s: float) -> Array:
    left, top, width, height = take.window
    if take.mirrored:
        left, width = left + width, -width
    across, down = take.sway * np.sin(time_s * np.array([8, 12]) * take.speed + take.gamma * 50)
    source = np.array([[width, 0, left * (WIDTH - 1) + across], [0, height, top * (HEIGHT - 1) + down]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(gray, source, (WIDTH, HEIGHT), flags=flags, borderMode=cv2.BORDER_REPLICATE)

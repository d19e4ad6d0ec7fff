"""A picture as a camera or a decoder hands it over, converted only as far as a scorer asks."""

from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from edge_tad.arrays import Array
from edge_tad.errors import FrameError

MIN_SIDE = 32
MAX_PIXELS = 8192 * 8192
_CHANNELS = {"bgr": 3, "rgb": 3, "gray": 1, "nv12": 1}


class Picture(Protocol):
    """Pixels as they are stored, and how to turn them upright."""

    @property
    def quarter_turns(self) -> int:
        """Counter-clockwise turns that make the picture upright."""

    @property
    def pixel_aspect(self) -> float:
        """Width over height of one stored pixel."""

    def luma(self) -> tuple[Array, bool]:
        """Brightness as uint8 (h, w), and whether it spans 16..235 rather than 0..255. May be a view."""

    def bgr(self) -> Array:
        """Colour as uint8 (h, w, 3). May be a view."""


def size_problem(width: int, height: int) -> str | None:
    """Why a picture of this size is refused, or None."""
    if min(width, height) < MIN_SIDE:
        return f"a picture of {width} x {height} is too small: each side needs {MIN_SIDE} pixels"
    if width * height > MAX_PIXELS:
        return f"a picture of {width} x {height} is past the limit of {MAX_PIXELS // 1_000_000} megapixels"
    return None


@dataclass(frozen=True)
class ArrayPicture:
    """A caller's array in a declared pixel format."""

    image: Array
    pixel_format: str
    quarter_turns: int = 0
    pixel_aspect: float = 1.0

    @classmethod
    def checked(cls, image: object, pixel_format: str) -> "ArrayPicture":
        """Wraps `image`, or refuses it when it cannot be what `pixel_format` says."""
        if pixel_format not in _CHANNELS:
            raise FrameError(f"unknown pixel_format {pixel_format!r}: use one of {', '.join(_CHANNELS)}")
        if not isinstance(image, np.ndarray):
            raise FrameError(f"image must be a NumPy array in host memory, not {type(image).__name__}")
        if image.dtype != np.uint8:
            raise FrameError(f"image must be uint8 in 0..255, not {image.dtype}: convert it first")
        channels = _CHANNELS[pixel_format]
        if channels == 1 and image.ndim == 3 and image.shape[2] == 1:
            image = image[:, :, 0]
        if image.ndim < 2 or image.shape[2:] != ((3,) if channels == 3 else ()):
            wanted = "(height, width, 3)" if channels == 3 else "(rows, width)"
            raise FrameError(f"a {pixel_format} image has the shape {wanted}, not {image.shape}")
        height, width = image.shape[:2]
        if pixel_format == "nv12":
            if height % 3 or width % 2:
                raise FrameError(f"an nv12 image has height * 3 / 2 rows and an even width, not {image.shape}")
            height = height * 2 // 3
        if problem := size_problem(width, height):
            raise FrameError(problem)
        return cls(image, pixel_format)

    def luma(self) -> tuple[Array, bool]:
        if self.pixel_format == "gray":
            return self.image, False
        if self.pixel_format == "nv12":
            return self.image[: len(self.image) * 2 // 3], True
        return cv2.cvtColor(self.image, cv2.COLOR_BGR2GRAY if self.pixel_format == "bgr" else cv2.COLOR_RGB2GRAY), False

    def bgr(self) -> Array:
        if self.pixel_format == "bgr":
            return self.image
        codes = {"rgb": cv2.COLOR_RGB2BGR, "gray": cv2.COLOR_GRAY2BGR, "nv12": cv2.COLOR_YUV2BGR_NV12}
        return cv2.cvtColor(self.image, codes[self.pixel_format])

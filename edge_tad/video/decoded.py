"""A decoder's frame as a `Picture`."""

import threading
from dataclasses import dataclass
from functools import cached_property

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from edge_tad.arrays import Array

_LUMA_PLANE_FIRST = frozenset(
    {"yuv420p", "yuv422p", "yuv444p", "yuvj420p", "yuvj422p", "yuvj444p", "nv12", "nv21", "gray"}
)
_UNTAGGED = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED
_HD_ROWS = 720
_local = threading.local()


@dataclass(frozen=True)
class DecodedPicture:
    frame: av.VideoFrame
    pixel_aspect: float = 1.0

    @property
    def size(self) -> tuple[int, int]:
        return self.frame.width, self.frame.height

    @property
    def quarter_turns(self) -> int:
        return round(self.frame.rotation / 90) % 4

    def luma(self) -> tuple[Array, bool]:
        frame = self.frame
        if frame.format.name not in _LUMA_PLANE_FIRST:
            studio_range = frame.format.name.startswith("yuv") and frame.color_range != ColorRange.JPEG
            frame = _reformatter().reformat(frame, format="yuv420p" if studio_range else "gray")
        else:
            studio_range = frame.format.name != "gray" and frame.color_range != ColorRange.JPEG
        plane = frame.planes[0]
        rows = np.frombuffer(memoryview(plane), np.uint8, frame.height * plane.line_size).reshape(frame.height, -1)
        return rows[:, : frame.width], studio_range

    def bgr(self) -> Array:
        return self._bgr

    @cached_property
    def _bgr(self) -> Array:
        untagged_hd = self.frame.colorspace == _UNTAGGED and self.frame.height >= _HD_ROWS
        colours = Colorspace.ITU709 if untagged_hd else None
        return _reformatter().reformat(self.frame, format="bgr24", src_colorspace=colours).to_ndarray()


def _reformatter() -> VideoReformatter:
    """This thread's own. A frame's would be set up again for each frame, and two threads could not share it."""
    if not hasattr(_local, "reformatter"):
        _local.reformatter = VideoReformatter()
    return _local.reformatter

"""Writes pictures as an MP4 that browsers play."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import cv2

from edge_tad.arrays import Array
from edge_tad.files import written_whole

_CLOCK = Fraction(1, 1000)


def write_movie(path: Path, pictures: Iterable[tuple[float, Array]], threads: int = 0) -> None:
    """Each picture is BGR with even sides, and comes with its time in seconds. All take the size of the first."""
    with written_whole(path) as partial, partial.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", 30, {"preset": "superfast", "crf": "25", "threads": str(threads)})
        assert isinstance(stream, av.VideoStream)
        first_s, stamp = None, -1
        for time_s, image in pictures:
            if first_s is None:
                first_s, (stream.height, stream.width), stream.codec_context.time_base = time_s, image.shape[:2], _CLOCK
            planes = cv2.cvtColor(cv2.resize(image, (stream.width, stream.height)), cv2.COLOR_BGR2YUV_I420)
            frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")  # type: ignore[arg-type]
            frame.pts = stamp = max(round((time_s - first_s) / _CLOCK), stamp + 1)
            frame.time_base = _CLOCK
            container.mux(stream.encode(frame))
        container.mux(stream.encode())

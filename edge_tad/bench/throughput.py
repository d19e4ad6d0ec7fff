"""Counts the frames a second that get scored when several cameras play at once, decoding included."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from time import perf_counter

from edge_tad.pipeline.scan import play
from edge_tad.stream import Stream
from edge_tad.video.recording import Damage, Recording

_WARM_UP_FRAMES = 16  # a scorer's first frames are cheap, so a count over few would flatter


def frames_per_second(new_stream: Callable[[], Stream], recording: Recording, cameras: int, seconds: float) -> float:
    began = perf_counter()

    def watch(_: int) -> int:
        frames = 0
        while True:
            with closing(play(recording.read(), new_stream())) as played:
                for item in played:
                    frames += not isinstance(item, Damage) and item[1].strength is not None
                    if perf_counter() > began + seconds and frames * cameras >= _WARM_UP_FRAMES:
                        return frames

    with ThreadPoolExecutor(cameras) as pool:
        return sum(pool.map(watch, range(cameras))) / (perf_counter() - began)

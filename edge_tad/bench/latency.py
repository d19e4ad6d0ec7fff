"""Times each stage of scoring, frame by frame, with nothing overlapped."""

from collections.abc import Iterator
from contextlib import closing
from time import perf_counter

from edge_tad.errors import VideoError
from edge_tad.stream import Stream
from edge_tad.video.recording import Recording, Shot


def timed_frames(stream: Stream, recording: Recording) -> Iterator[dict[str, float] | None]:
    """The stages of each judged frame, or None for one on which a network rested.

    Decoding counts every picture since the last sampled one.
    """
    decode_ms, judged = 0.0, False
    with closing(recording.read()) as items:
        mark = perf_counter()
        for item in items:
            decode_ms += (perf_counter() - mark) * 1e3
            if isinstance(item, Shot) and (result := stream.see(item.picture, item.time_ns)).sampled:
                if result.strength is not None:
                    judged = True
                    yield None if result.skipped else {"decode": decode_ms, **stream.stages_ms}
                decode_ms = 0.0
            mark = perf_counter()
    if not judged:
        raise VideoError("no frame of it could be judged, so there is nothing to time")

"""Decodes a few stretches of a file in one pass. It never seeks, which many recorders' files do not survive."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import av

from edge_tad.video.packets import Packet, decode_packet, stamp_ns
from edge_tad.video.timeline import Timeline

Span = tuple[float, float]  # seconds
_REORDERED_S = 0.5  # a picture may be stored this long after ones that are shown later
_MOST_HELD = 600  # packets; a file with no key frames is decoded whole instead


def in_spans(time_s: float, spans: Sequence[Span]) -> bool:
    return any(first <= time_s <= last for first, last in spans)


def decode_spans(
    packets: Iterable[Packet], stream: av.VideoStream, timeline: Timeline, spans: Sequence[Span]
) -> Iterator[tuple[av.VideoFrame, int]]:
    """The pictures in `spans`, with their times. The rest of the file is read, and not decoded."""
    last_ns = -1
    for packet in chain(_needed(packets, stream, timeline, spans), [None]):
        for frame in decode_packet(stream, packet):
            if isinstance(frame, str) or frame.pts is None:
                continue
            if in_spans((last_ns := max(frame.pts, last_ns + 1)) / 1e9, spans):
                yield frame, last_ns


def _needed(
    packets: Iterable[Packet], stream: av.VideoStream, timeline: Timeline, spans: Sequence[Span]
) -> Iterator[Packet]:
    """From the key frame before each span. Their stamps become nanoseconds from the first picture."""
    wider, held = [(first - _REORDERED_S, last + _REORDERED_S) for first, last in spans], list[Packet]()
    end_s = max(last for _, last in wider)
    for packet in packets:
        stamp = stamp_ns(packet, stream)
        now_ns = 0 if packet.is_discard else timeline.place(stamp, (0, 0))[0]
        shown_ns = timeline.expected(stamp)
        packet.pts, packet.dts = now_ns if shown_ns is None else shown_ns, None
        if now_ns / 1e9 > end_s:
            return
        wanted = in_spans(now_ns / 1e9, wider)
        held = [packet] if packet.is_keyframe else [*held, packet]
        if wanted or len(held) > _MOST_HELD:
            yield from held
            held = []

"""Reads and decodes a stream's packets, with each failure as a cause and not an exception."""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import av
import numpy as np
from av.container import InputContainer

from edge_tad.video.transport import breaks_beat

if TYPE_CHECKING:  # it is generic in the stubs alone
    Packet = av.Packet[Any]
else:
    Packet = av.Packet

_STEADY_PACKETS = 12


def decode_packet(stream: av.VideoStream, packet: Packet | None) -> Iterator[av.VideoFrame | str]:
    if packet is not None and packet.is_corrupt:
        yield "data is missing"
    try:
        yield from stream.codec_context.decode(packet)
    except av.FFmpegError as error:
        yield f"a picture cannot be decoded: {error.strerror}"


def read_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[Packet | str]:
    # A transport stream can lose whole packets with no sign but a break in its steady beat.
    stamps: deque[int] = deque(maxlen=_STEADY_PACKETS if container.format.name == "mpegts" else 0)
    try:
        for packet in container.demux(stream):
            if packet.dts is not None:
                if len(stamps) == _STEADY_PACKETS and breaks_beat(np.diff(stamps), packet.dts - stamps[-1]):
                    yield "data is missing"
                stamps.append(packet.dts)
            yield packet
    except av.FFmpegError as error:
        yield f"the rest of the file cannot be read: {error.strerror}"


def stamp_ns(item: av.VideoFrame | Packet, stream: av.VideoStream) -> int | None:
    base = stream.time_base
    return None if item.pts is None or base is None else item.pts * base.numerator * 10**9 // base.denominator

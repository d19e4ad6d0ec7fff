"""Tells whether an MPEG transport stream was cut off or lost pictures. It has no header to promise a length."""

from pathlib import Path

import numpy as np

from edge_tad.arrays import Array

_SYNC, _PACKET_BYTES = 0x47, 188
_LAYOUTS = ((188, 0), (192, 4), (204, 0))  # bytes from one packet to the next, and before each one's sync byte
_TAIL_PACKETS = 2000
_REORDERED = 8  # pictures


def is_cut_short(path: Path, video_id: int, times_s: Array) -> bool:
    """`times_s` are its pictures'. Decoders often take half a picture without complaint, so they cannot say."""
    size = path.stat().st_size
    for stride, lead in _LAYOUTS:
        if size % stride == 0:
            tail = np.fromfile(path, np.uint8, offset=max(0, size - stride * _TAIL_PACKETS)).reshape(-1, stride)
            if np.mean(tail[:, lead] == _SYNC) > 0.5:
                packets = tail[:, lead : lead + _PACKET_BYTES].astype(int)
                video = packets[(packets[:, 1] & 0x1F) << 8 | packets[:, 2] == video_id]
                # A picture's last packet is padded, but for the one in 184 that fits exactly.
                padded = not len(video) or _is_padded(video[-1])
                return not padded or _lacks_pictures(times_s)
    return True


def breaks_beat(steps: Array, step: float) -> bool:
    """Whether `steps` are steady, and `step` is long enough to have skipped one of them."""
    return bool(steps.max() < 1.1 * steps.min() and step > 1.9 * steps.max())


def _is_padded(packet: Array) -> bool:
    has_field, length, flags = packet[3] & 0x20, packet[4], packet[5]
    if not has_field or length == 0:
        return bool(has_field)
    return bool(flags == 0 or length > (7 if flags & 0x10 else 1))  # a clock reference fills 7 bytes of the field


def _lacks_pictures(times_s: Array) -> bool:
    """Pictures are stored ahead of those shown before them, so a cut between pictures leaves a gap near the end."""
    steps = np.diff(times_s)
    before, last = steps[-3 * _REORDERED : -_REORDERED], steps[-_REORDERED:]
    return len(before) > 0 and breaks_beat(before, last.max())

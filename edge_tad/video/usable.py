"""The frames that a scorer would be given, for training and for checking an export."""

from collections.abc import Iterable, Iterator

from edge_tad.video.frame import Frame
from edge_tad.video.lookout import Lookout
from edge_tad.video.recording import Damage, Shot


def usable_frames(items: Iterable[Shot | Damage], camera: str) -> Iterator[tuple[Frame, bool]]:
    """Each frame, and whether it begins a new run."""
    lookout = Lookout(camera)
    for item in items:
        if isinstance(item, Shot) and (sight := lookout.see(item.picture, item.time_ns)) and sight.usable:
            yield sight.frame, sight.restart

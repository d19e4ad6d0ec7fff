"""Loads whatever finds road users for a fixed camera's scorer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from edge_tad.backends.contract import Backend
from edge_tad.bundle.reading import Bundle
from edge_tad.road_users.boxes import Finder
from edge_tad.road_users.small import SmallFinder
from edge_tad.road_users.yolo import Yolo


def load_finders(
    bundle: Bundle, backend: Backend, yolo: Path | None, traffic_lights: bool = False
) -> Callable[[], Finder]:
    """The user's YOLO graph if there is one, or else the bundle's own detector."""
    if yolo:
        shared = Yolo.load(yolo, backend, traffic_lights)
    elif "yolo" in bundle.manifest.graphs:
        shared = Yolo(bundle.load("yolo", backend), traffic_lights)
    else:  # the network is too small to gain much from a second thread, and the decoder needs the core
        return partial(SmallFinder, bundle.load("road_users", backend, threads=1))
    return lambda: shared

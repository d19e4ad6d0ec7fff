"""Loads the scorer that a bundle asks for."""

from collections.abc import Callable

from edge_tad.scorers import tgu, tthf
from edge_tad.scorers.contract import ScorerFactory
from edge_tad.scorers.dashcam import scorer as dashcam
from edge_tad.scorers.fixed import scorer as fixed
from edge_tad.scorers.loading import Loader

_LOADERS: dict[str, Callable[[Loader], ScorerFactory]] = {
    "motion": dashcam.load,
    "tracks": fixed.load,
    "tgu": tgu.load,
    "tthf": tthf.load,
}


def load_scorers(loader: Loader) -> ScorerFactory:
    bundle = loader.bundle
    if (load := _LOADERS.get(bundle.manifest.scorer)) is None:
        raise bundle.error(
            f"it needs the scorer {bundle.manifest.scorer!r}, which this release lacks: upgrade edge-tad"
        )
    if loader.yolo and bundle.manifest.camera == "dashcam":
        raise bundle.error("it is for dashcams, and an object detector serves fixed cameras only")
    return load(loader)

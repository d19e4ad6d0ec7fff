"""The way into the SDK."""

from os import PathLike
from pathlib import Path

from edge_tad.backends.choice import choose_backend
from edge_tad.bundle.manifest import Manifest
from edge_tad.bundle.reading import Bundle
from edge_tad.scorers.choice import load_scorers
from edge_tad.scorers.contract import ScorerFactory
from edge_tad.stream import Stream


class Detector:
    """A loaded model. All of its streams share its networks."""

    def __init__(self, manifest: Manifest, scorers: ScorerFactory, backend: str) -> None:
        self.manifest, self.backend = manifest, backend
        self._scorers = scorers

    @classmethod
    def load(
        cls, model: str | PathLike[str], backend: str = "auto", *, detector: str | PathLike[str] | None = None
    ) -> "Detector":
        """Loads "dashcam", "fixed" or the bundle at a path, and checks its graphs on the back end.

        `detector` is a YOLO11 or YOLOX graph in ONNX, for a fixed camera's model to find road users with.
        """
        bundle = Bundle(model if isinstance(model, str) else Path(model))
        bundle.check_ready()
        return cls.of(bundle, backend, detector)

    @classmethod
    def of(cls, bundle: Bundle, backend: str = "auto", detector: str | PathLike[str] | None = None) -> "Detector":
        """Loads an open bundle, whether or not its scores mean anything."""
        chosen = choose_backend(backend)
        scorers = load_scorers(bundle, chosen, None if detector is None else Path(detector))
        return cls(bundle.manifest, scorers, chosen.name)

    def stream(self, source: str = "camera") -> Stream:
        """A new stream, for one camera. Its events carry `source`."""
        return Stream(self.manifest, self._scorers, source)

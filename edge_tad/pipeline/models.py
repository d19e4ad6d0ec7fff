"""Chooses the detector for each recording, and loads each once."""

from pathlib import Path

from edge_tad.bundle.reading import Bundle
from edge_tad.detector import Detector
from edge_tad.errors import ModelError


class Models:
    def __init__(self, model: str | None = None, yolo: Path | None = None, backend: str = "auto") -> None:
        self.yolo, self.backend = yolo, backend
        self._given = Bundle(model) if model else None
        self._loaded: dict[str, Detector] = {}
        # What the user named is loaded at once, so that a mistake in it stops the job before any video is read.
        if self._given and yolo and self._given.manifest.camera == "dashcam":
            raise ModelError(f"{model} is for dashcams, and an object detector serves fixed cameras only")
        if self._given or yolo:
            self.detector(self.only_camera or "fixed")

    @property
    def only_camera(self) -> str | None:
        """The kind of camera that a given model is for."""
        return self._given.manifest.camera if self._given else None

    def bundle(self, camera: str) -> Bundle:
        return self._given or Bundle(camera)

    def detector(self, camera: str) -> Detector:
        if camera not in self._loaded:
            yolo = self.yolo if camera == "fixed" else None
            self._loaded[camera] = Detector.of(self.bundle(camera), self.backend, yolo)
        return self._loaded[camera]

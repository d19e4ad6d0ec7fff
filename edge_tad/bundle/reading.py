"""Opens a bundle, and loads its graphs once they have proved themselves on this back end."""

import hashlib
import io
import zipfile
from pathlib import Path

import msgspec
import numpy as np

from edge_tad.arrays import Array
from edge_tad.backends.contract import Backend, Runner, drift
from edge_tad.bundle.manifest import FORMAT_VERSION, MANIFEST_NAME, Manifest, StoredFile
from edge_tad.errors import ModelError

BUILT_IN = Path(__file__).parents[1] / "builtin"
FP16_TOLERANCE = 0.03
_MAX_MANIFEST_BYTES = 4_000_000
_MAX_FILE_BYTES = 2_000_000_000  # ONNX's own limit for one file


class _Versioned(msgspec.Struct):
    format_version: int


class Bundle:
    def __init__(self, model: str | Path) -> None:
        """`model` is "dashcam", "fixed" or the path of a bundle."""
        path = BUILT_IN / model if model in ("dashcam", "fixed") else Path(model)
        self.folder = path.parent if path.name == MANIFEST_NAME else path
        if not (self.folder / MANIFEST_NAME).is_file():
            cause = f"it has no {MANIFEST_NAME}" if path.exists() else "it does not exist"
            raise ModelError(f'{model}: not a bundle: {cause}; give "dashcam", "fixed" or the folder of a bundle')
        text = self._read(MANIFEST_NAME, _MAX_MANIFEST_BYTES)
        self.digest = hashlib.sha256(text).hexdigest()  # covers the graphs too, through their hashes
        try:
            document = text.decode("utf-8-sig")
            if (version := msgspec.json.decode(document, type=_Versioned).format_version) > FORMAT_VERSION:
                raise self.error(f"it is from a newer release (format {version}): upgrade edge-tad")
            self.manifest = msgspec.json.decode(document, type=Manifest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.error(f"{MANIFEST_NAME} is corrupt: {error}") from None

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.folder}: {cause}")

    def check_ready(self) -> None:
        if not self.manifest.provenance.trained:
            raise self.error("it is untrained, so its scores are noise: only `edge-tad bench` takes it")

    def load(self, name: str, backend: Backend, threads: int = 0, batch: int | None = 1) -> Runner:
        if (graph := self.manifest.graphs.get(name)) is None:
            raise self.error(f"{MANIFEST_NAME} lists no graph named {name}")
        onnx, (inputs, wanted) = self.verified(graph.onnx), self.reference(name)
        try:
            runner = backend.load(onnx, threads, batch)
            error = drift(runner.run(*inputs), wanted)
        except ModelError as cause:
            raise self.error(f"{graph.onnx.name}: {cause}") from cause
        tolerance = max(graph.tolerance, FP16_TOLERANCE if runner.precision == "fp16" else 0)
        if not error <= tolerance:
            raise self.error(
                f"{graph.onnx.name} fails its reference check on {backend.name}, with an error of {error:.2g} "
                f"where {tolerance:.2g} is allowed: try another back end"
            )
        return runner

    def reference(self, name: str) -> tuple[list[Array], list[Array]]:
        """Inputs of a graph, and the outputs that they should give."""
        stored = self.manifest.graphs[name].reference
        try:
            with np.load(io.BytesIO(self.verified(stored)), allow_pickle=False) as arrays:
                inputs, outputs = ([arrays[key] for key in arrays if key.startswith(side)] for side in ("in", "out"))
        except (ValueError, TypeError, zipfile.BadZipFile):
            raise self.error(f"{stored.name} is not an archive of plain NumPy arrays") from None
        return inputs, outputs

    def verified(self, stored: StoredFile) -> bytes:
        content = self._read(stored.name, _MAX_FILE_BYTES)
        if hashlib.sha256(content).hexdigest() != stored.sha256:
            raise self.error(f"{stored.name} is corrupt: its hash is not the one in {MANIFEST_NAME}")
        return content

    def _read(self, name: str, limit: int) -> bytes:
        path = self.folder / name
        try:
            if path.stat().st_size > limit:
                raise self.error(f"{name} is past the limit of {limit // 1_000_000} MB")
            return path.read_bytes()
        except OSError as error:
            raise self.error(f"{name}: {error.strerror}") from None

"""Picks a back end by name."""

from importlib import import_module

from edge_tad.backends.contract import Backend
from edge_tad.errors import ModelError

# Fastest first. Each is imported only when chosen.
_BACKENDS = {
    "openvino": ("edge_tad.backends.openvino_cpu", "OpenVinoBackend"),
    "onnxruntime": ("edge_tad.backends.onnxruntime_cpu", "OnnxRuntimeBackend"),
}
NAMES = tuple(_BACKENDS)


def choose_backend(name: str = "auto") -> Backend:
    """The named back end, which never falls back to another; for "auto", the fastest one installed."""
    if name != "auto" and name not in _BACKENDS:
        raise ModelError(f"unknown back end {name!r}: use one of auto, {', '.join(NAMES)}")
    candidates = NAMES if name == "auto" else (name,)
    causes = []
    for candidate in candidates:
        module, factory = _BACKENDS[candidate]
        try:
            backend: Backend = getattr(import_module(module), factory)()
        except ImportError as error:
            causes.append(f"{candidate} cannot be imported ({error})")
        else:
            return backend
    raise ModelError(f"{'; '.join(causes)}: run `pip install {candidates[0]}`")

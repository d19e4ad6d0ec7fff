"""Finds back ends by name. Each is imported only when it is tried."""

from importlib import import_module

from edge_tad.backends.contract import Backend
from edge_tad.backends.names import CPU_NAMES, GPU_NAMES, NAMES
from edge_tad.cuda.driver import INSTALL, the_gpu
from edge_tad.errors import ModelError

_CLASSES = {
    "tensorrt": ("tensorrt_gpu", "TensorRtBackend"),
    "onnxruntime-tensorrt": ("onnxruntime_gpu", "TensorRtProviderBackend"),
    "onnxruntime-cuda": ("onnxruntime_gpu", "CudaProviderBackend"),
    "openvino": ("openvino_cpu", "OpenVinoBackend"),
    "onnxruntime": ("onnxruntime_cpu", "OnnxRuntimeBackend"),
}


def named_backend(name: str) -> Backend:
    """That back end or an error that says what it lacks, and never another."""
    if name not in NAMES:
        raise ModelError(f"unknown back end {name!r}: use one of auto, {', '.join(NAMES)}")
    if name in GPU_NAMES:
        the_gpu()
    module, factory = _CLASSES[name]
    try:
        return getattr(import_module(f"edge_tad.backends.{module}"), factory)()
    except ImportError as error:
        remedy = INSTALL if name in GPU_NAMES else f"run `pip install {name}`"
        raise ModelError(f"the back end {name} cannot be imported ({error}): {remedy}") from None


def cpu_backend() -> Backend:
    """The fastest one that is installed."""
    try:
        return named_backend(CPU_NAMES[0])
    except ModelError:
        return named_backend(CPU_NAMES[1])

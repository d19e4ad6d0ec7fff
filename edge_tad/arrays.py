"""Names for the arrays that cross module boundaries."""

from typing import Any, Protocol

from numpy.typing import NDArray

# OpenCV's stubs lose the element type, so each use states its own shape, type and unit.
Array = NDArray[Any]


class CudaArray(Protocol):
    """An array of PyCUDA, CuPy, Numba or torch, in GPU memory."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...

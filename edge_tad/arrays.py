"""Names for the arrays that cross module boundaries."""

from typing import Any

from numpy.typing import NDArray

# OpenCV's stubs lose the element type, so each use states its own shape, type and unit.
Array = NDArray[Any]

"""What every back end offers."""

from dataclasses import dataclass
from typing import Protocol

from edge_tad.arrays import Array


@dataclass(frozen=True)
class Port:
    name: str
    shape: tuple[int | None, ...]  # None where the graph leaves a dimension free
    dtype: str  # NumPy's name for it


class Runner(Protocol):
    """One loaded graph. Any number of threads may call `run` at once."""

    @property
    def inputs(self) -> tuple[Port, ...]: ...

    def run(self, *inputs: Array) -> list[Array]:
        """The graph's outputs, in its own order. The caller owns them."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def load(self, graph: bytes, threads: int = 0, batch: int | None = 1) -> Runner:
        """Prepares a serialised ONNX graph, at the precision that it states. No `threads` means every core.

        `batch` is the size that a free first dimension will always have, which lets a back end plan ahead.
        """

"""What every back end offers."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from edge_tad.arrays import Array
from edge_tad.cuda.memory import Tensor

_NODES_BYTES = 4_000_000  # a graph's nodes are stored ahead of its weights


@dataclass(frozen=True)
class Port:
    name: str
    shape: tuple[int | None, ...]  # None where the graph leaves a dimension free
    dtype: str  # NumPy's name for it


class Runner(Protocol):
    """One loaded graph. Any number of threads may call it at once."""

    inputs: tuple[Port, ...]
    precision: str  # that it really computes in

    def run(self, *inputs: Tensor) -> list[Array]:
        """The graph's outputs, in its own order. The caller owns them."""

    def run_in_place(self, *inputs: Tensor) -> list[Tensor]:
        """The same, left where they were computed."""
        return list(self.run(*inputs))


class Backend(Protocol):
    name: str
    on_gpu: bool = False

    def load(self, graph: bytes, threads: int = 0, batch: int | None = 1) -> Runner:
        """Prepares a serialised ONNX graph. No `threads` means every core.

        `batch` is the size that a free first dimension will always have, which lets a back end plan ahead.
        """


def stored_precision(graph: bytes) -> str:
    """What a CPU computes a graph in: it widens FP16 again."""
    return "int8" if b"QuantizeLinear" in graph[:_NODES_BYTES] else "fp32"


def drift(outputs: list[Array], wanted: list[Array]) -> float:
    """The worst output's root mean square error, relative to its own size. NaN if any value is."""
    if not wanted or [output.shape for output in outputs] != [output.shape for output in wanted]:
        return np.inf
    errors = [
        np.linalg.norm(output.astype(np.float64) - right) / (np.linalg.norm(right.astype(np.float64)) + 1e-12)
        for output, right in zip(outputs, wanted, strict=True)
    ]
    return float(np.max(errors))

"""Exports one network of a bundle, with the reference that a back end must later match."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from edge_tad.arrays import Array
from edge_tad.backends.choice import cpu_backend, named_backend
from edge_tad.backends.contract import Runner, drift
from edge_tad.bundle.manifest import Precision
from edge_tad.bundle.reading import FP16_TOLERANCE
from edge_tad.bundle.writing import NewGraph
from edge_tad.errors import ModelError
from edge_tad.export.graphs import Inputs, Narrowing, narrowed, to_onnx

# How far another back end may stray from the one that the export was checked on.
_TOLERANCES = {"fp32": 1e-3, "fp16": FP16_TOLERANCE, "int8": 0.25}


@dataclass(frozen=True)
class Part:
    graph: NewGraph
    runner: Runner


@dataclass(frozen=True)
class Agreement:
    """Between PyTorch and the export, on frames that played no part in calibrating it."""

    measure: str
    error: float
    limit: float
    samples: int

    def __str__(self) -> str:
        return f"Against PyTorch on {self.samples} samples, {self.measure} is {self.error:.2g} (limit {self.limit:g})."

    def enforce(self, precision: Precision) -> None:
        if not self.error <= self.limit:
            raise ModelError(
                f"the {precision} export drifts from PyTorch, so it was not written: {self.measure} is "
                f"{self.error:.2g}, where {self.limit:g} is allowed; use a wider precision"
            )


def in_torch(network: torch.nn.Module, inputs: Inputs) -> list[Array]:
    with torch.no_grad():
        outputs = network.eval()(*map(torch.from_numpy, inputs))
    return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]


def export_part(
    network: torch.nn.Module,
    examples: Sequence[Inputs],
    reference: Inputs,
    names: tuple[Sequence[str], Sequence[str]],
    precision: Precision,
    narrowing: Narrowing,
    licence: str,
) -> Part:
    """`examples` calibrate INT8. `reference` is stored in the bundle, so it should be drawn and not filmed."""
    onnx = narrowed(to_onnx(network, reference, *names), precision, examples, narrowing)
    runner = cpu_backend().load(onnx)
    # INT8's ranges suit real frames and not the drawn one, so there it is its own reference.
    outputs = runner.run(*reference) if precision == "int8" else in_torch(network, reference)
    for name, each in (("", runner), (" on ONNX Runtime", named_backend("onnxruntime").load(onnx))):
        error = drift(each.run(*reference), outputs)
        Agreement(f"the relative error{name}", error, _TOLERANCES[precision], 1).enforce(precision)
    return Part(NewGraph(onnx, reference, outputs, _TOLERANCES[precision], precision, licence), runner)

"""Writes a network as an ONNX graph, in FP32, FP16 or INT8."""

import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch

from edge_tad.arrays import Array
from edge_tad.backends import onnxruntime_cpu  # noqa: F401  # turns ONNX Runtime's telemetry off before its import
from edge_tad.bundle.manifest import Precision
from edge_tad.export.half import to_fp16

Inputs = Sequence[Array]
_OPSET = 17
_CALIBRATION_CHUNK = 4  # inputs whose activations are held in memory at once


def to_onnx(
    network: torch.nn.Module, example: Inputs, inputs: Sequence[str] = ("input",), outputs: Sequence[str] = ("output",)
) -> bytes:
    """The first dimension of every input and output is left free, as the batch."""
    graph = io.BytesIO()
    with _quiet(), torch.no_grad():
        torch.onnx.export(
            network.eval(),
            tuple(map(torch.from_numpy, example)),
            graph,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
            opset_version=_OPSET,
            dynamo=False,  # the newer exporter writes source paths into the graph
        )
    return graph.getvalue()


def narrowed(graph: bytes, precision: Precision, examples: Sequence[Inputs], may: Callable[[str], bool]) -> bytes:
    """`may` says, from a node's name, whether it may leave FP32. Inputs and outputs keep their types."""
    if precision == "fp32":
        return graph
    model = onnx.load_from_string(graph)
    exact = [node.name for node in model.graph.node if not may(node.name)]
    with _quiet():
        return (
            to_fp16(model, set(exact)).SerializeToString() if precision == "fp16" else _to_int8(model, exact, examples)
        )


def _to_int8(model: onnx.ModelProto, exact: list[str], examples: Sequence[Inputs]) -> bytes:
    """Weights take 7 bits, so that sums cannot saturate on CPUs without VNNI."""
    from onnxruntime import quantization

    names = [port.name for port in model.graph.input]

    class Examples:
        def __len__(self) -> int:
            return len(examples)

        def set_range(self, start_index: int, end_index: int) -> None:
            self._remaining = iter(examples[start_index:end_index])

        def get_next(self) -> dict[str, Array] | None:
            example = next(self._remaining, None)
            return None if example is None else dict(zip(names, example, strict=True))

    stride = max(size for size in range(1, _CALIBRATION_CHUNK + 1) if len(examples) % size == 0)
    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            model,
            path := Path(folder, "int8.onnx"),
            Examples(),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool", "AveragePool", "Resize", "Concat", "ConvTranspose"],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=exact,
            extra_options={"CalibStridedMinMax": stride},
        )
        return path.read_bytes()


@contextmanager
def _quiet() -> Iterator[None]:
    """Both libraries give advice that concerns us, and not whoever exports a model."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)

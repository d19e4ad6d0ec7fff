"""Writes the built-in networks as ONNX graphs."""

import io
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization

from edge_tad.arrays import Array

_OPSET = 17


def to_onnx(network: torch.nn.Module, example: Array, free_batch: bool = False) -> bytes:
    graph = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the newer exporter writes source paths into the graph, so the older is used
        torch.onnx.export(
            network.eval(),
            (torch.from_numpy(example),),
            graph,  # type: ignore[arg-type]
            input_names=["input"],
            output_names=["output"],
            dynamic_axes={"input": {0: "batch"}, "output": {0: "batch"}} if free_batch else None,
            opset_version=_OPSET,
            dynamo=False,
        )
    return graph.getvalue()


def to_int8(graph: bytes, examples: Sequence[Array]) -> bytes:
    """Calibrates on `examples`. Weights take 7 bits, so that sums cannot saturate on CPUs without VNNI."""
    remaining = ({"input": example} for example in examples)

    class Examples:
        def get_next(self) -> dict[str, Array] | None:
            return next(remaining, None)

    model = onnx.load_from_string(graph)
    convolutions = [node.name for node in model.graph.node if node.op_type == "Conv"]
    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            model,
            path := Path(folder, "int8.onnx"),
            Examples(),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=[convolutions[0], convolutions[-1]],  # faint differences go in, fine offsets come out
        )
        return path.read_bytes()

"""The ONNX Runtime back end."""

import os
from typing import Any

from edge_tad.arrays import Array
from edge_tad.backends.contract import Port
from edge_tad.errors import ModelError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


class OnnxRuntimeBackend:
    name = "onnxruntime"

    def load(self, graph: bytes, threads: int = 0, batch: int | None = 1) -> "OnnxRuntimeRunner":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # a failure is raised, and need not be printed too
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning starves the decoder
        if batch:
            options.add_free_dimension_override_by_name("batch", batch)
        try:
            return OnnxRuntimeRunner(onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"]))
        except Exception as error:  # its errors share no narrower base
            raise ModelError("ONNX Runtime cannot load it as an ONNX graph") from error


class OnnxRuntimeRunner:
    def __init__(self, session: Any) -> None:
        self._session = session
        self.inputs = tuple(
            Port(
                port.name,
                tuple(side if isinstance(side, int) else None for side in port.shape),
                _DTYPES.get(port.type, port.type.removeprefix("tensor(").removesuffix(")")),
            )
            for port in session.get_inputs()
        )

    def run(self, *inputs: Array) -> list[Array]:
        try:
            return list(self._session.run(None, {port.name: a for port, a in zip(self.inputs, inputs, strict=True)}))
        except Exception as error:
            raise ModelError("ONNX Runtime cannot run the graph on this input") from error

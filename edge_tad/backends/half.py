"""Puts part of an ONNX graph in FP16.

ONNX Runtime's converter passes FP16 between the nodes that it is told to leave in FP32, and a large sum overflows
there. Here a tensor is cast only where it crosses from one precision to the other.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def to_fp16(model: onnx.ModelProto, exact: set[str]) -> onnx.ModelProto:
    """Nodes named in `exact` stay in FP32, and so do the graph's inputs and outputs."""
    graph = model.graph
    inferred = onnx.shape_inference.infer_shapes(model).graph
    floats = {
        value.name
        for value in (*inferred.input, *inferred.value_info, *inferred.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    nodes: list[onnx.NodeProto] = []
    made = {False: {*weights, *(port.name for port in graph.input)}, True: set[str]()}  # by whether it is FP16

    def in_precision(name: str, half: bool) -> str:
        twin = f"{name}/fp16"
        if name not in made[half]:
            made[half].add(name)
            if name in weights:
                graph.initializer.append(
                    numpy_helper.from_array(numpy_helper.to_array(weights[name]).astype(np.float16), twin)
                )
            else:
                source, target, kind = (name, twin, TensorProto.FLOAT16) if half else (twin, name, TensorProto.FLOAT)
                nodes.append(helper.make_node("Cast", [source], [target], f"{target}/cast", to=kind))
        return twin if half else name

    for node in graph.node:
        half = node.name not in exact and node.op_type not in ("Cast", "Constant", "ConstantOfShape", "Range")
        for index, name in enumerate(node.input):
            if name in floats or name in weights:
                node.input[index] = in_precision(name, half and not (node.op_type == "Resize" and index))  # scales
        for index, name in enumerate(node.output):
            if name in floats:
                made[half].add(name)
                node.output[index] = f"{name}/fp16" if half else name
        nodes.append(node)
    for port in graph.output:
        in_precision(port.name, False)
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    converted = helper.make_graph(nodes, graph.name, graph.input, graph.output, kept)
    return helper.make_model(converted, opset_imports=model.opset_import, ir_version=model.ir_version)

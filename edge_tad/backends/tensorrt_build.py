"""Builds an engine. One recipe serves TensorRT 10.3 to 11, and TensorRT for RTX."""

from typing import Any

from edge_tad.backends.gpu_runner import Plan
from edge_tad.errors import ModelError


def build_engine(trt: Any, logger: Any, plan: Plan) -> bytes:
    """`trt` is the module. Strong typing keeps each node at the precision that the graph gives it."""
    builder = trt.Builder(logger)
    engine = _built(trt, logger, builder, plan, strongly_typed=True)
    if engine is None and hasattr(trt.BuilderFlag, "FP16"):  # TensorRT 10 has more ways to build a weakly typed one
        engine = _built(trt, logger, builder, plan, strongly_typed=False)
    if engine is None:
        raise ModelError(f"TensorRT {trt.__version__} cannot build an engine from it; its own message is above")
    return bytes(engine)


def _built(trt: Any, logger: Any, builder: Any, plan: Plan, strongly_typed: bool) -> Any:
    network = builder.create_network(strongly_typed << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(plan.onnx):
        raise ModelError(f"TensorRT {trt.__version__} cannot read it: {parser.get_error(0).desc()}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.clear_flag(trt.BuilderFlag.TF32)  # what stays in FP32 needs all of its digits
    if not strongly_typed:
        config.set_flag(trt.BuilderFlag.FP16)
    for name, shape in plan.shapes.items():
        profile.set_shape(name, shape, shape, plan.widest[name])
    config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config)

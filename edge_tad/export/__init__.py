"""Turns PyTorch networks into checked ONNX graphs and bundles. Needs the `export` extra."""

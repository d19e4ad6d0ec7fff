"""Runs ONNX graphs, on whichever inference library this device has."""

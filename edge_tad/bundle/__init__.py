"""Bundles: a manifest, ONNX graphs and their reference outputs, in one folder."""

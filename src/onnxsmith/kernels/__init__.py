"""Fused INT8 transformer blocks in C, as a custom operator of ONNX Runtime."""

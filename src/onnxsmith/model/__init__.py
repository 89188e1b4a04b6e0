"""Find, read, describe and write ONNX models."""

"""From PyTorch to a checked ONNX file. Only `entry` may be imported where torch is missing."""

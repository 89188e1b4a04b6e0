"""The Open Inference Protocol: bytes to feeds, and answers to bytes."""

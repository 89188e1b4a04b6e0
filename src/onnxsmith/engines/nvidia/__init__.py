"""The parts of the TensorRT engine: its library, the GPU, building, and running."""

"""Find transformer blocks, and write them as nodes of the fused INT8 kernels."""

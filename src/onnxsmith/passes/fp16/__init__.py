"""FP16 wherever the samples and the graph show it to be safe, and FP32 elsewhere."""

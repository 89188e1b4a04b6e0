"""Graph to graph: clean-up and precisions."""

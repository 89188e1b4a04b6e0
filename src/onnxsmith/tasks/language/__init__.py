"""Causal language models: scored by perplexity, and run by generating."""

"""Encoder-decoders such as T5 and BART: a text goes in, and a text comes out."""

"""Run an encoder-decoder: its two graphs on their engines, and the search for its tokens."""

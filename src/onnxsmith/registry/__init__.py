"""Versions of models, which of them is live, and the history of both."""

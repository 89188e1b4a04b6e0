"""Embedding: one vector a row, compared by cosine."""

"""Structured pruning: whole channels and heads go, and least squares makes up for them."""

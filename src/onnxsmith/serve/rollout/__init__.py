"""Figures for each version, and what follows from them."""

"""Measure models and bundles side by side, as `load` gives them to a user."""

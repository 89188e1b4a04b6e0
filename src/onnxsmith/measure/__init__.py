"""Time, and an accuracy drop with its interval."""

"""The compile cache: compile once, and never load a stale or wrong artifact."""

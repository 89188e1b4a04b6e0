"""Models that can be had by name: the catalogue, manifests, and checked downloads."""

"""Worker processes, on this machine or on a Ray cluster, and the limits on them."""

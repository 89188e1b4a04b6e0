"""What the search tries, and in which order."""

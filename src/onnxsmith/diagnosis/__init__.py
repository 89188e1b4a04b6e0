"""Look into models: what they are, what may go wrong, and where two of them part."""

"""Users' files to samples, and the preprocessing that makes them."""

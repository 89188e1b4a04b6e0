"""Choose among models: the shortlist, their scores on common samples, and the pick."""

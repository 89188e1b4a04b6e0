"""Where a variant answers as the source model does, and the guard that keeps calls there."""

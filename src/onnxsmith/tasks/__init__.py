"""How each kind of model's outputs are read and scored."""

"""Detection: a list of boxes for each image."""

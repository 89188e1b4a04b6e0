"""Classification: one answer a row, out of a fixed set of classes."""

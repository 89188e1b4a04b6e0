"""The INT8 quantizer: statistics taken once, repairs for each region, and any mix with float."""

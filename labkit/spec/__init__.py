"""What an op promises: its operands, dimensions, parameters and tolerance."""

"""A PyTorch reference, in float64 and on values that carry a bound. Its modules need PyTorch."""

"""The reduction kernel: passes over rows, with totals between them."""

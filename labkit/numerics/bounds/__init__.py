"""`ulp="auto"`: a reference runs on values that carry a bound on what a kernel's arithmetic may lose.

Importing the modules fills `Bounded`'s tables of what it can follow.
"""

from labkit.numerics.bounds import elementwise, moves, ordering, products, sums

__all__ = ["elementwise", "moves", "ordering", "products", "sums"]

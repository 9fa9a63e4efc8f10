"""Precision: the shortcuts in arithmetic that a kernel's author accepts."""

from dataclasses import dataclass, fields
from typing import Any

from labkit import dtypes
from labkit.errors import unknown_name

PRODUCTS = ("tf32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
SUMS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True, repr=False)
class Precision:
    """The numerical shortcuts that a kernel takes, for `lk.impl(f, precision=...)`.

    By default labkit requires float32 arithmetic, so TF32 and 16-bit partial sums fail. A precision widens
    the bound by what its shortcuts can lose. See docs/method/tolerance.md for the exact allowances.

    Args:
        products: The format to which the operands of a matrix product or convolution are rounded or
            truncated: `"tf32"`, `"float16"`, `"bfloat16"`, `"float8_e4m3fn"` or `"float8_e5m2"`.
        accumulate: The format in which those products are summed: `"float32"`, `"float16"` or `"bfloat16"`.
        fast_math: Allow CUDA's approximate functions, such as `__expf`, and flushing subnormals to zero.
    """

    products: str | None = None
    accumulate: str | None = None
    fast_math: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.fast_math, bool):
            raise TypeError(f"fast_math is True or False, not {self.fast_math!r}.")
        object.__setattr__(self, "products", _format(self.products, "products", PRODUCTS))
        object.__setattr__(self, "accumulate", _format(self.accumulate, "accumulate", SUMS))

    def __repr__(self) -> str:
        given = (f"{each.name}={value!r}" for each in fields(self) if (value := getattr(self, each.name)))
        return f"lk.Precision({', '.join(given)})".replace("'", '"')

    @property
    def narrows_products(self) -> bool:
        return bool(self.products or self.accumulate)

    @property
    def label(self) -> str:
        """For tables, as in "tf32 + fast math". The default has none."""
        parts = (self.products, self.accumulate and f"{self.accumulate} sums", self.fast_math and "fast math")
        return " + ".join(part for part in parts if part)


def _format(given: Any, argument: str, known: tuple[str, ...]) -> str | None:
    """Its name, from any spelling of a dtype."""
    if given is None:
        return None
    name = dtypes.as_dtype(given).name if dtypes.names_a_dtype(given) else str(given).lower()
    if name not in known:
        raise unknown_name(f"format for {argument}:", given, known)
    return name


FULL = Precision()

"""Bit operations and shifts, of integers and bools."""

from functools import partial
from pathlib import Path

import numpy as np

from labkit.api.declare import elementwise
from labkit.dtypes import BOOL, INT8, INTEGERS
from labkit.engine.headers import read

_declare = partial(
    elementwise, inputs="x y", dtypes=[BOOL, *INTEGERS], header=read(Path(__file__).with_suffix(".cuh"))
)
_shift = partial(_declare, promote=lambda dtype: INT8 if dtype == BOOL else dtype)

bitwise_and = _declare("bitwise_and", "x & y", reference=np.bitwise_and)
bitwise_or = _declare("bitwise_or", "x | y", reference=np.bitwise_or)
bitwise_xor = _declare("bitwise_xor", "x ^ y", reference=np.bitwise_xor)
bitwise_not = _declare("bitwise_not", "complement(x)", inputs="x", reference=np.invert)
left_shift = _shift("left_shift", "shifted_left(x, y)", reference=np.left_shift)
right_shift = _shift("right_shift", "shifted_right(x, y)", reference=np.right_shift)

"""Ops that pass values on without arithmetic."""

from functools import partial

import numpy as np

from labkit.graph.declare import elementwise

_declare = partial(elementwise, dtypes="all")

where = _declare("where", "condition ? x : y", inputs="condition:mask x:choice y:choice", reference=np.where)
masked_fill = _declare(
    "masked_fill",
    "mask ? value : x",
    inputs="x:choice mask:mask value:fill",
    reference=lambda x, mask, value: np.where(mask, value, x),
)
full_like = _declare(
    "full_like", "value", inputs="x:like value:fill", reference=lambda x, value: value, out_dtype="given"
)
astype = _declare("astype", "x", inputs="x:choice", reference=lambda x: x, out_dtype="given")

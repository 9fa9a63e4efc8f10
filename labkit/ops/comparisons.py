"""Comparisons and logic. Each gives bool, exactly."""

from functools import partial

import numpy as np

from labkit.api.declare import elementwise

_test = partial(elementwise, out_dtype="bool", dtypes="all")
_PAIR = "x:comparand y:comparand"

equal = _test("equal", "x == y", inputs=_PAIR, reference=np.equal)
not_equal = _test("not_equal", "x != y", inputs=_PAIR, reference=np.not_equal)
less = _test("less", "x < y", inputs=_PAIR, reference=np.less, dtypes="real")
less_equal = _test("less_equal", "x <= y", inputs=_PAIR, reference=np.less_equal, dtypes="real")
greater = _test("greater", "x > y", inputs=_PAIR, reference=np.greater, dtypes="real")
greater_equal = _test("greater_equal", "x >= y", inputs=_PAIR, reference=np.greater_equal, dtypes="real")

logical_and = _test("logical_and", "x && y", inputs="x:truth y:truth", reference=np.logical_and)
logical_or = _test("logical_or", "x || y", inputs="x:truth y:truth", reference=np.logical_or)
logical_not = _test("logical_not", "!x", inputs="x:truth", reference=np.logical_not)
isnan = _test("isnan", "x != x", inputs="x", reference=np.isnan)
isfinite = _test("isfinite", "T(x - x) == T(0)", inputs="x", reference=np.isfinite)

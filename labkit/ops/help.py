"""What the built-ins' help says, where their declarations have no docstring to say it."""

import inspect

from labkit.api.help import help_text
from labkit.api.op import Op

_COMPLEX = (
    "\n\nFor complex numbers, the budget is in ULP of the result's modulus, and holds for finite inputs."
)
_SUMMARIES = {
    "add": "`x + y`, broadcast and promoted as in NumPy. Integers wrap.",
    "subtract": "`x - y`, broadcast and promoted as in NumPy. Integers wrap.",
    "multiply": "`x * y`, broadcast and promoted as in NumPy. Integers wrap." + _COMPLEX,
    "divide": "`x / y`, broadcast and promoted as in NumPy. Integers divide to float64." + _COMPLEX,
    "power": (
        "x to the power y, with C99's special values.\n\n"
        "For integers, a negative scalar exponent raises `ValueError`. One in an array gives 0, 1 or -1."
    ),
    "negative": "`-x`. Integers wrap.",
    "abs": "The absolute value of x. For a complex number, the result is real.",
    "equal": "`x == y`, as bools. Integers compare exactly, at any sign and size.",
    "not_equal": "`x != y`, as bools. NaN differs from everything.",
    "less": "`x < y`, as bools. False where either is NaN.",
    "less_equal": "`x <= y`, as bools. False where either is NaN.",
    "greater": "`x > y`, as bools. False where either is NaN.",
    "greater_equal": "`x >= y`, as bools. False where either is NaN.",
    "logical_and": "Whether both x and y are nonzero.",
    "logical_or": "Whether x or y is nonzero.",
    "logical_not": "Whether x is zero.",
    "isnan": "Whether x is NaN.",
    "isfinite": "Whether x is neither infinite nor NaN.",
    "where": "x where the condition holds, and y elsewhere. All three broadcast.",
    "masked_fill": "x, with `value` wherever `mask` is true. x and the mask both broadcast.",
    "full_like": "An array like x, filled with `value`.",
    "astype": (
        "x converted to `dtype`. From float to integer it truncates and saturates, and NaN gives 0.\n"
        "float8_e4m3fn saturates at ±448, and other floats overflow to infinity."
    ),
    "maximum": "The greater of x and y. NaN wins, and +0 is above -0.",
    "minimum": "The lesser of x and y. NaN wins, and -0 is below +0.",
    "sqrt": "The square root of x. Integers give a float.",
    "rsqrt": "`1 / sqrt(x)`. Integers give a float.",
    "exp": "e to the power x. Integers give a float.",
    "log": "The natural logarithm of x. Integers give a float.",
    "log1p": "`log(1 + x)`, accurate near 0. Integers give a float.",
    "tanh": "The hyperbolic tangent of x. Integers give a float.",
    "sigmoid": "`1 / (1 + exp(-x))`. Integers give a float.",
    "silu": (
        "`x * sigmoid(x)`. Integers give a float.\n\n"
        "The negative tail keeps its relative accuracy down to the subnormals. -inf gives NaN, as in PyTorch."
    ),
    "erf": "The error function of x. Integers give a float.",
    "sin": "The sine of x, in radians. Integers give a float.",
    "cos": "The cosine of x, in radians. Integers give a float.",
    "round": "The whole number nearest to x, with ties to even, in x's dtype. Integers are unchanged.",
    "bitwise_and": "`x & y`, broadcast and promoted as in NumPy.",
    "bitwise_or": "`x | y`, broadcast and promoted as in NumPy.",
    "bitwise_xor": "`x ^ y`, broadcast and promoted as in NumPy.",
    "bitwise_not": "`~x`: every bit flipped, or for a bool its opposite.",
    "left_shift": "`x << y`. A count that is negative, or the width or more, gives 0. Bools shift as int8.",
    "right_shift": (
        "`x >> y`, keeping the sign. Bools shift as int8.\n\n"
        "A count that is negative, or the width or more, gives 0, or -1 if x is negative."
    ),
}
_PARAMETERS = {
    "dtype": 'The result\'s dtype, such as `"float16"`',
    "keepdims": "Whether to keep the reduced axes, with length 1",
    "eps": "A number that is added under the square root",
    "ignore_index": "The target that marks a row to ignore",
    "approximate": '`"none"`, or `"tanh"` for `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`',
    "depth": "A positive integer, or a one-element array. Reading that from a GPU synchronises",
    "out_of_range": (
        'What an index outside 0 to `depth - 1` does. `"zero"` gives a row of `off_value`. `"raise"` raises '
        '`IndexError`, and synchronises. `"wrap"` counts an index from `-depth` to -1 from the end'
    ),
}
_OF_A_REDUCTION = {"axis": "One axis, a tuple of axes, or `None` for all"}
_OF_A_SUM = _OF_A_REDUCTION | {"dtype": "The dtype to which the terms are cast, and that of the result"}
_OWN_PARAMETERS = {
    **dict.fromkeys(("sum", "mean"), _OF_A_SUM),
    **dict.fromkeys(("max", "min", "any", "all"), _OF_A_REDUCTION),
    **{name: {"axis": "One axis, or `None` for a flat index in C order"} for name in ("argmax", "argmin")},
    **{name: {"axis": "The axis to normalise along"} for name in ("softmax", "log_softmax")},
    "one_hot": {"axis": "The position of the new axis"},
}


def describe(op: Op) -> None:
    summary = _SUMMARIES.get(op.name) or inspect.cleandoc(op.definition.function.__doc__)  # type: ignore[attr-defined]
    op.__doc__ = help_text(op.definition, summary, _PARAMETERS | _OWN_PARAMETERS.get(op.name, {}))

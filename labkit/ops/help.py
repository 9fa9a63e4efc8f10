"""What the built-ins' help says, where their declarations have no docstring to say it."""

import inspect

from labkit.api.help import help_text
from labkit.api.op import Op

_SUMMARIES = {
    "add": "x + y, broadcast and promoted as in NumPy. Integers wrap.",
    "subtract": "x - y, broadcast and promoted as in NumPy. Integers wrap.",
    "multiply": "x * y, broadcast and promoted as in NumPy. Integers wrap.",
    "divide": "x / y, broadcast and promoted as in NumPy. Integers divide to float64.",
    "power": "x to the power y, with C99's special values. An integer's negative power is truncated.",
    "negative": "-x. Integers wrap.",
    "abs": "The absolute value of x. That of a complex number is real.",
    "equal": "x == y, as bools. Integers compare exactly, at any sign and size.",
    "not_equal": "x != y, as bools. NaN differs from everything.",
    "less": "x < y, as bools. False where either is NaN.",
    "less_equal": "x <= y, as bools. False where either is NaN.",
    "greater": "x > y, as bools. False where either is NaN.",
    "greater_equal": "x >= y, as bools. False where either is NaN.",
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
    "rsqrt": "1 / sqrt(x). Integers give a float.",
    "exp": "e to the power x. Integers give a float.",
    "log": "The natural logarithm of x. Integers give a float.",
    "log1p": "log(1 + x), accurate near 0. Integers give a float.",
    "tanh": "The hyperbolic tangent of x. Integers give a float.",
    "sigmoid": "1 / (1 + exp(-x)). Integers give a float.",
    "silu": "x * sigmoid(x). Integers give a float, and -inf gives NaN.",
    "erf": "The error function of x. Integers give a float.",
    "sin": "The sine of x, in radians. Integers give a float.",
    "cos": "The cosine of x, in radians. Integers give a float.",
    "round": "The whole number nearest to x, with ties to even, in x's dtype. Integers are unchanged.",
    "bitwise_and": "x & y, broadcast and promoted as in NumPy.",
    "bitwise_or": "x | y, broadcast and promoted as in NumPy.",
    "bitwise_xor": "x ^ y, broadcast and promoted as in NumPy.",
    "bitwise_not": "~x: every bit flipped, or for a bool its opposite.",
    "left_shift": "x << y. A count that is negative, or the width or more, gives 0.",
    "right_shift": "x >> y, keeping the sign. A count that is negative, or the width or more, gives 0 or -1.",
}
_PARAMETERS = {
    "dtype": 'the result\'s, such as "float16"',
    "keepdims": "whether the reduced axes stay, with length 1",
    "eps": "added under the square root",
    "ignore_index": "the target of a row that is to have no loss",
    "approximate": '"none", or "tanh" for the form with (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2',
    "depth": "the length of the new axis",
    "out_of_range": '"zero", "raise" or "wrap"',
}


def describe(op: Op) -> None:
    parameters = op.definition.parameters
    if parameters.start:
        axis = "where the shorter operand's dimensions start in the other's; by default as in NumPy"
    else:
        axis = (
            "the one to work along; in a reduction, None is all" if parameters.axis else "the new one's place"
        )
    summary = _SUMMARIES.get(op.name) or inspect.cleandoc(op.definition.function.__doc__)  # type: ignore[attr-defined]
    op.__doc__ = help_text(op.definition, summary, _PARAMETERS | {"axis": axis})

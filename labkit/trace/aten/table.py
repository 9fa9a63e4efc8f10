"""The ATen ops that the engine reaches, by name. A rule takes its op's arguments, with Traced tensors."""

import operator
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from math import inf
from typing import Any, NamedTuple

import labkit as lk
from labkit.frameworks.aten import scaled
from labkit.trace import views
from labkit.trace.aten import formulas, losses, moves, pointwise, reductions, values
from labkit.trace.aten.derivatives import by_its_slope
from labkit.trace.aten.formulas import FUNCTIONS
from labkit.trace.aten.pointwise import clamp, to_whole
from labkit.trace.aten.reductions import along, extreme, truth
from labkit.trace.aten.values import created, created_like, diagonal_of, filled, held
from labkit.trace.nodes import Traced
from labkit.trace.rough import cheapest


class RuleKind(Enum):
    """What is done for a rule. In the first three, PyTorch checks the arguments and gives the dtype."""

    PROMOTED = auto()  # its tensors, but for masks, are converted to that dtype
    COMPARED = auto()  # its two operands are cast to their common dtype
    UNCONVERTED = auto()
    OWN = auto()  # nothing: it checks its arguments, and gives PyTorch's dtypes
    VIEW = auto()  # PyTorch says where its elements lie. They share memory with its first argument


class Rule(NamedTuple):
    kind: RuleKind
    function: Callable[..., Any]


def _builtins(names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(lk, name) for name in names.split()}


_PROMOTED: dict[str, Callable[..., Any]] = {
    **_builtins("abs maximum minimum sqrt rsqrt log log1p tanh erf sin cos where"),
    **_builtins("bitwise_and bitwise_or bitwise_xor bitwise_not"),
    "exp": pointwise.exp,
    **FUNCTIONS,
    **{name: to_whole(name) for name in ("floor", "ceil", "trunc")},
    "round": lambda x: lk.round(x),
    "frac": lambda x: x - FUNCTIONS["trunc"](x),
    "add": lambda x, y, alpha=1: x + scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - scaled(x, alpha),
    "mul": operator.mul,
    "neg": operator.neg,
    "div": pointwise.divide,
    "floor_divide": formulas.floor_divide,
    "fmod": formulas.fmod,
    "remainder": formulas.remainder,
    "reciprocal": lambda x: 1 / x,
    "pow": pointwise.power,
    "addcmul": lambda x, a, b, value=1: x + scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + scaled(a, value) / b,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "sign": pointwise.sign,
    "sgn": pointwise.sign,
    "atan2": formulas.atan2,
    "logaddexp": pointwise.logaddexp,
    "xlogy": pointwise.xlogy,
    "nan_to_num": pointwise.nan_to_num,
    "fmax": lambda x, y: lk.where((x >= y) | lk.isnan(y), x, y),
    "fmin": lambda x, y: lk.where((x <= y) | lk.isnan(y), x, y),
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, max: clamp(x, max=max),
    **dict.fromkeys(("lshift", "bitwise_left_shift"), lk.left_shift),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), lk.right_shift),
    # Activations
    "relu": pointwise.relu,
    "threshold": pointwise.threshold,
    "hardtanh": pointwise.hardtanh,
    "hardsigmoid": pointwise.hardsigmoid,
    "hardswish": by_its_slope(lambda x: x * pointwise.hardsigmoid(x)),
    "hardshrink": lambda x, lambd=0.5: lk.where(abs(x) <= lambd, 0, x),
    "softshrink": lambda x, lambd=0.5: lk.where(abs(x) <= lambd, 0, lk.where(x > 0, x - lambd, x + lambd)),
    "leaky_relu": pointwise.leaky_relu,
    "_prelu_kernel": lambda x, weight: x * lk.where(x > 0, 1, weight),
    "elu": pointwise.elu,
    "celu": lambda x, alpha=1: pointwise.elu(x, alpha, 1, 1 / alpha),
    "sigmoid": cheapest(lk.sigmoid),
    "silu": cheapest(lk.silu),
    "gelu": cheapest(lk.gelu),
    "softplus": pointwise.softplus,
    "mish": by_its_slope(lambda x: x * lk.tanh(pointwise.softplus(x))),
    "log_sigmoid_forward": lambda x: (pointwise.log_sigmoid(x), x),  # the second is a buffer for autograd
    # Selection
    "masked_fill": lambda x, mask, value: lk.where(mask, held(value, x), x),
    "tril": lambda x, diagonal=0: lk.where(diagonal_of(x) <= diagonal, x, held(0, x)),
    "triu": lambda x, diagonal=0: lk.where(diagonal_of(x) >= diagonal, x, held(0, x)),
    "fill": filled,
    "zero": lambda x: filled(x, 0),
    # Copies
    "cat": moves.cat,
    "stack": lambda tensors, dim=0: views.stack(tensors, dim),
    "flip": lambda x, dims: views.flip(x, tuple(dims) if x.ndim else ()),
    "roll": moves.roll,
    # Reductions and losses
    "mean": along(lk.mean),
    "amax": along(lk.max),
    "amin": along(lk.min),
    "max": extreme(lk.max, lk.argmax),
    "min": extreme(lk.min, lk.argmin),
    "logsumexp": reductions.logsumexp,
    "linalg_vector_norm": reductions.vector_norm,
    "norm": reductions.vector_norm,
    "_softmax": lambda x, dim, half_to_float: lk.softmax(x, dim),
    "_log_softmax": lambda x, dim, half_to_float: lk.log_softmax(x, dim),
    "mse_loss": losses.mse,
    "huber_loss": losses.huber,
    "smooth_l1_loss": losses.smooth_l1,
    "binary_cross_entropy": losses.bce,
    "binary_cross_entropy_with_logits": losses.bce_with_logits,
}
_UNCONVERTED: dict[str, Callable[..., Any]] = {
    **_builtins("isnan logical_and logical_or logical_not"),
    "logical_xor": lambda x, y: (x != 0) != (y != 0),
    "isinf": lambda x: abs(values.stored(x)) == inf,
    "isposinf": lambda x: values.stored(x) == inf,
    "isneginf": lambda x: values.stored(x) == -inf,
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), lambda x, dtype=None: x),
    "copy": lambda x, source, non_blocking=False: filled(x, source),
    "sum": reductions.total,
    "count_nonzero": lambda x, dim=None: reductions.total(x != 0, dim),
    "any": truth(lk.any),
    "all": truth(lk.all),
    "argmax": lambda x, dim=None, keepdim=False: lk.argmax(x, dim, keepdims=keepdim),
    "argmin": lambda x, dim=None, keepdim=False: lk.argmin(x, dim, keepdims=keepdim),
}
_OWN: dict[str, Callable[..., Any]] = {
    "var": lambda *args, **keywords: reductions.var_mean(*args, **keywords)[0],
    "std": lambda *args, **keywords: reductions.std_mean(*args, **keywords)[0],
    "var_mean": reductions.var_mean,
    "std_mean": reductions.std_mean,
    "native_layer_norm": reductions.layer_norm,
    "native_batch_norm": reductions.batch_norm,
    "native_group_norm": reductions.group_norm,
    "repeat": moves.repeat,
    "constant_pad_nd": moves.constant_pad,
    "pixel_shuffle": moves.pixel_shuffle,
    "pixel_unshuffle": moves.pixel_unshuffle,
    "nll_loss_forward": losses.nll,
    "nll_loss2d_forward": losses.nll,
    "arange": values.arange,
    "scalar_tensor": lambda value, dtype=None: created((), value if dtype else float(value), dtype),
    "full": created,
    "new_full": created_like,
    "full_like": lambda x, value, dtype=None: created_like(x, x.shape, value, dtype),
}
for _name, _value in (("empty", 0.0), ("zeros", 0.0), ("ones", 1.0)):
    for _form, _full in ((_name, "full"), (f"new_{_name}", "new_full"), (f"{_name}_like", "full_like")):
        _OWN[_form] = partial(_OWN[_full], value=_value)
_VIEWS = (
    "view _unsafe_view squeeze unsqueeze expand slice select split split_with_sizes unbind unsafe_split "
    "permute transpose t diagonal unfold alias detach lift_fresh"
)
RULES = {
    name: Rule(kind, function)
    for kind, functions in {
        RuleKind.PROMOTED: _PROMOTED,
        RuleKind.COMPARED: {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
        RuleKind.UNCONVERTED: _UNCONVERTED,
        RuleKind.OWN: _OWN,
        RuleKind.VIEW: dict.fromkeys(_VIEWS.split(), Traced.viewed),
    }.items()
    for name, function in functions.items()
}

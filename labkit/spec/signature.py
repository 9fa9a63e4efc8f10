"""An op's arguments: operands, each with a role, and the parameters that steer it."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from labkit import dtypes
from labkit.dtypes import DType
from labkit.errors import unknown_name
from labkit.spec.dimensions import LEADING, Dim, Dims, parse_dims, spelled

ROLES = {
    "value": "a number, promoted with the others",
    "comparand": "a value, but integers meet in a type that holds them all",
    "exponent": "a value, but a negative integer scalar is refused",
    "truth": "a number of any dtype, true where nonzero",
    "choice": "a value that is only passed on: a scalar must fit, and an array's bits are kept",
    "fill": "one number, converted to the others' dtype, in which it must fit",
    "mask": "bools or integers, true where nonzero",
    "index": "integers",
    "like": "lends its shape, dtype and memory order, and is not read",
}
ARITHMETIC = ("value", "comparand", "exponent", "truth")
PROMOTED = (*ARITHMETIC, "choice", "like")
RESERVED = ("out", "backend", "tuning")
# Stands for a tuple's member that is None. Its type sets it apart from a cotangent of 0.0 in a call's key.
ABSENT = False

_MATRIX = (Dim("rows"), Dim("columns"))
_INSIDE = r"(?:[^()]|\([^()]*\))*"  # a pair of parentheses
_OPERAND = re.compile(rf"(\w+)(?:\[([^\]]*)\])?((?::\s*\w+(?:\({_INSIDE}\))?)*)(?:[\s,]+|$)")
_SUFFIX = re.compile(rf":\s*(\w+)(?:\(({_INSIDE})\))?")
_OPTION = re.compile(r"\s*(?:ignore\s*=\s*(?P<ignore>-?\d+)|unique\s*=\s*(?P<unique>True|False))\s*")


class Omitted(float):
    """The default of an input that may be None. Operands are arrays and numbers, so this takes its place."""

    def __repr__(self) -> str:
        return "None"


class Operand(NamedTuple):
    name: str
    role: str = "value"
    dims: Dims | None = None  # for an op that is not elementwise
    domain: str | None = None  # bounds an index. It is written as a dimension is, and may name parameters
    ignore: int | None = None  # one more value that an index may have
    dtype: DType | None = None  # None: it is the case's
    values: str | Callable[..., Any] | None = None  # such as "finite", or a function of (rng, shape)
    is_cotangent: bool = False
    is_unique: bool = False  # an index in which no value comes twice, but the ignored one
    is_offsets: bool = False  # an index that ascends from 0 to its domain, both included

    def in_call(self, params: Mapping[str, Any]) -> "Operand":
        """A call that gives `ignore_index` ignores that value, in place of the declared one."""
        given = params.get("ignore_index")
        if self.ignore is None or not isinstance(given, Integral):
            return self
        return self._replace(ignore=int(given))


def dims_in_cases(arrays: Sequence[Operand]) -> list[Dims]:
    """An array with no dimensions of its own has the first one's, or is a matrix."""
    usual = _MATRIX if not arrays or arrays[0].dims is None else arrays[0].dims
    return [usual if x.dims is None else x.dims for x in arrays]


def parse_operands(text: str | Sequence[str]) -> tuple[Operand, ...]:
    """Read "x mask:mask value:fill", or "x[rows, 2*d] scale[d]:float32 at[n]:index(rows, ignore=-1)"."""
    rest, operands = (text if isinstance(text, str) else " ".join(text)).strip(), []
    while rest:
        if not (match := _OPERAND.match(rest)):
            raise ValueError(
                f"Cannot read the operands at {rest!r}. Write them like 'x mask:mask value:fill', "
                "or 'x[rows, d] scale[d]:float32'."
            )
        name, dims, suffixes = match.groups()
        operand = Operand(name, dims=None if dims is None else parse_dims(dims))
        for word, domain in _SUFFIX.findall(suffixes):
            operand = _with_suffix(operand, word, domain, match[0].strip())
        operands.append(operand)
        rest = rest[match.end() :]
    return tuple(operands)


def _with_suffix(operand: Operand, word: str, domain: str, whole: str) -> Operand:
    if word == "offsets":
        if (
            not domain
            or "," in domain
            or len(operand.dims or ()) != 1
            or Dim(LEADING) in (operand.dims or ())
        ):
            raise ValueError(
                f"Offsets have one dimension and an end, as in 'starts[b+1]:offsets(t)': got {whole!r}."
            )
        return _with_suffix(operand, "index", domain, whole)._replace(is_offsets=True)
    if domain and word != "index":
        raise ValueError(f"Only an index has a domain, as in 'ids[n]:index(rows)': got {whole!r}.")
    if operand.role != "value" if word in ROLES else operand.dtype is not None:
        raise ValueError(f"An operand has one role and one dtype at most: got {whole!r}.")
    if word not in ROLES:
        if word not in ("float", "int") and not dtypes.names_a_dtype(word):
            raise unknown_name(
                "role or dtype", word, [*ROLES, "offsets", *(dtype.name for dtype in dtypes.ALL)]
            )
        return operand._replace(dtype=dtypes.as_dtype(word))
    if not domain:
        return operand._replace(role=word)
    size, *rest = domain.split(",")
    options = [match for match in map(_OPTION.fullmatch, rest) if match]
    given = {name: text for match in options for name, text in match.groupdict().items() if text}
    if len(given) < len(rest) or "=" in size or len(dims := parse_dims(size)) != 1 or Dim(LEADING) in dims:
        raise ValueError(
            f"Cannot read the domain in {whole!r}. "
            "Write index(n), index(n, ignore=-100) or index(n, unique=True)."
        )
    ignore = int(given["ignore"]) if "ignore" in given else None
    return operand._replace(
        role=word, domain=dims[0].text, ignore=ignore, is_unique=given.get("unique") == "True"
    )


def spelled_operand(x: Operand) -> str:
    """As `parse_operands` reads it."""
    options = [f"ignore={x.ignore}"] * (x.ignore is not None) + ["unique=True"] * x.is_unique
    role = "offsets" if x.is_offsets else x.role
    suffixes = [f"{role}({', '.join([x.domain, *options])})" if x.domain else role] * (role != "value")
    dims = "" if x.dims is None else f"[{spelled(x.dims)}]"
    return ":".join([x.name + dims, *suffixes, *([] if x.dtype is None else [x.dtype.name])])


def parse_inputs(text: str | Sequence[str]) -> tuple[Operand, ...]:
    inputs = parse_operands(text)
    for each in inputs:
        name = each.name
        if not name.isidentifier() or keyword.iskeyword(name) or name in (*RESERVED, "T", "Stored"):
            raise ValueError(f"An input cannot be called {name!r}.")
        if each.role == "index" and each.dtype is not None and each.dtype not in dtypes.INTEGERS:
            raise ValueError(f"{name} is an index, so it cannot be {each.dtype}.")
    if not inputs or len({each.name for each in inputs}) < len(inputs):
        raise ValueError(f"An op needs at least one input, and a different name for each: got {text!r}.")
    return inputs


class Signature:
    def __init__(
        self, op_name: str, parameters: Sequence[inspect.Parameter], inputs: tuple[Operand, ...]
    ) -> None:
        names = [parameter.name for parameter in parameters]
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or p.name in RESERVED for p in parameters):
            raise TypeError(f"{op_name} must name each argument, and none may be {' or '.join(RESERVED)}.")
        if missing := [each.name for each in inputs if each.name not in names]:
            raise unknown_name(f"argument of {op_name}", missing[0], names)
        self.op_name, self.inputs, self.parameters = op_name, inputs, tuple(parameters)
        self.input_names = tuple(each.name for each in inputs)
        self.arguments = inputs  # as a call gives them
        self.lengths: Mapping[str, int] = {}  # of those that are tuples
        self.params = tuple(name for name in names if name not in self.input_names)
        self.positional = tuple(p.name for p in parameters if p.kind != p.KEYWORD_ONLY)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.param_defaults = {name: self.defaults[name] for name in self.params if name in self.defaults}
        self.optional = [name for name, x in self.defaults.items() if isinstance(x, Omitted)]
        self.names, self._names = tuple(names), frozenset(names)
        self._blank = dict.fromkeys(names)
        # How many positional arguments are exactly the inputs, or -1 if a call needs more than those.
        leads = self.positional[: len(inputs)] == self.input_names and not self.optional
        self.plain_count = len(inputs) if leads and self.defaults.keys() >= set(self.params) else -1

    def bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inputs in order, and the parameters by name. Several times faster than inspect's own."""
        if len(args) == self.plain_count and keywords.keys() <= self.param_defaults.keys():
            return tuple(args), {**self.param_defaults, **keywords}
        given = dict(zip(self.positional, args, strict=False), **keywords)
        values = self.defaults | given
        if len(given) != len(args) + len(keywords) or values.keys() != self._names:
            try:
                inspect.Signature(self.parameters).bind(*args, **keywords)
            except TypeError as error:
                raise TypeError(f"{self.op_name}{self.public()}: {error}.") from None
        for name in self.optional:
            if values[name] is None:
                values[name] = self.defaults[name]
        ordered = self._blank | values  # in the declared order
        return tuple(map(ordered.pop, self.input_names)), ordered

    def supplied(self, params: Mapping[str, Any]) -> list[Operand]:
        """The inputs that a call gives by position, when it names `params`."""
        return [each for each in self.inputs if each.name not in params]

    def arrange(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of a call, as a person would write it: by position as far as that goes."""
        names = (name for name in self.input_names if name not in params)
        keywords = dict(zip(names, inputs, strict=False), **params)
        args = []
        for name in self.positional:
            if name not in keywords:
                break
            args.append(keywords.pop(name))
        return args, keywords

    def complete(self, operands: Sequence[Any], params: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """All the inputs and all the parameters of a case's call, defaults included."""
        return self.bind(*self.arrange(operands, params))

    def public(self) -> inspect.Signature:
        extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in RESERVED]
        return inspect.Signature([*(p.replace(annotation=p.empty) for p in self.parameters), *extra])


class TupleSignature(Signature):
    """Some arguments are tuples, as a gradient's cotangents are. Each of their members is an input."""

    def __init__(
        self,
        op_name: str,
        parameters: Sequence[inspect.Parameter],
        arguments: tuple[Operand, ...],
        lengths: Mapping[str, int],
    ) -> None:
        super().__init__(op_name, parameters, arguments)
        self._whole, self.lengths = Signature(op_name, parameters, arguments), lengths
        self.inputs = tuple(member for each in arguments for member in self._members(each))
        self.input_names = tuple(each.name for each in self.inputs)
        self.plain_count = -1

    def _members(self, argument: Operand) -> list[Operand]:
        numbers = range(self.lengths.get(argument.name, 0))
        return [argument._replace(name=f"{argument.name}{i}") for i in numbers] or [argument]

    def bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given, params = self._whole.bind(args, keywords)
        inputs: list[Any] = []
        for name, value in zip(self._whole.input_names, given, strict=True):
            if name not in self.lengths:
                inputs.append(value)
            elif isinstance(value, tuple | list) and len(value) == self.lengths[name]:
                inputs += (ABSENT if member is None else member for member in value)
            else:
                raise TypeError(
                    f"{self.op_name}: {name} must be a tuple of {self.lengths[name]}, one a result."
                )
        return tuple(inputs), params

    def arrange(self, inputs: Sequence[Any], params: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        grouped: list[Any] = []
        rest = list(inputs)
        for each in self._whole.supplied(params):
            length = self.lengths.get(each.name, 0)
            grouped += [tuple(rest[:length])] if length else rest[:1]
            del rest[: length or 1]
        return self._whole.arrange(grouped, params)

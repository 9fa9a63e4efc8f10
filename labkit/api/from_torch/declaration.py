"""The declaration that a PyTorch function and its examples come to."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from math import prod
from typing import Any

import torch
from torch import nn

from labkit import dtypes
from labkit.api.declare import constrained, declare
from labkit.api.from_torch import domains
from labkit.api.from_torch.arguments import Arguments, bound
from labkit.api.from_torch.definition import TorchDefinition
from labkit.api.from_torch.dimensions import FOUND, Axis, final_names, renamed, tied
from labkit.api.from_torch.limits import LimitSearch
from labkit.api.from_torch.modules import WithWeights, weights_of
from labkit.api.from_torch.probe import Probe
from labkit.api.from_torch.reference import TorchReference
from labkit.errors import TraceError, unknown_name
from labkit.layout import Layout, Shape
from labkit.numerics.bounds.bounded import differs_from_plain
from labkit.spec.contract import AUTO
from labkit.spec.dimensions import LEADING, Dim, names_of, sizes_of
from labkit.spec.signature import Operand, Signature, parse_operands, spelled_operand
from labkit.spec.size_rules import read_sizes

_MOST_FIXED_WEIGHTS = 1 << 22  # elements. Every case draws them all, so larger ones vary as inputs do
_INDEX_DTYPES = (dtypes.INT32, dtypes.INT64)


def declared(
    reference: Any, examples: Sequence[Any], params: Any, inputs: Any, more: dict[str, Any]
) -> TorchDefinition:
    if not callable(reference) or isinstance(reference, type):
        raise TypeError(f"from_torch takes a function, or an instance of a module, not {reference!r}.")
    if not isinstance(params, Mapping) or any(isinstance(x, list | range) and not x for x in params.values()):
        raise TypeError(
            f"params maps the reference's arguments to values, as in {{'eps': 1e-6}}, not {params!r}."
        )
    function, weights = reference, {}
    if isinstance(reference, nn.Module):
        weights = weights_of(reference)
        function = WithWeights(reference, len(examples), list(weights))
    elif isinstance(reference, WithWeights):
        weights = {name: weights_of(reference.module)[name] for name in reference.weights}
    name = more.pop("name", None) or _name_of(function)
    first = {each: x[0] if isinstance(x, list | range) else x for each, x in params.items()}
    arguments = bound(name, function, [*examples, *weights.values()], first)
    weight_names = [p.name for p in arguments.parameters[len(examples) : len(examples) + len(weights)]]
    held = dict(zip(weight_names, weights.values(), strict=True))
    search = _Search(name, function, arguments, held, inputs, more)
    definition = search.definition(more)
    given = {each: x for each, x in params.items() if each in arguments.others}
    return replace(definition, parameters=replace(definition.parameters, given=given))


def _name_of(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(inner, "__name__", type(inner).__name__)).replace("<lambda>", "reference")


class _Search:
    """`weights` are by the names that they have as inputs."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Arguments,
        weights: Mapping[str, torch.Tensor],
        inputs: Any,
        more: Mapping[str, Any],
    ) -> None:
        self._name, self._function, self._arguments, self._weights = name, function, arguments, weights
        self._tensors, self._listed = arguments.tensors, read_sizes(more.get("sizes"))
        self._layouts = [_layout(x) for x in self._tensors.values()]
        self._users = {x.name: x for x in parse_operands(inputs or "")}
        if unknown := [each for each in self._users if each not in self._tensors]:
            raise unknown_name(f"input of {name}", unknown[0], self._tensors)
        own = [x.dtype for x in self._layouts]
        fp8_last = sorted(own, key=lambda x: x in dtypes.FP8)  # it stays fp8 when other floats are tried
        self._dtype = next(x for kinds in ("f", "iu", "b") for x in fp8_last if dtypes.kind(x) in kinds)
        operands = constrained(list(map(self._operand, self._tensors, own)), more.get("values") or {})
        self._signature = Signature(name, arguments.parameters, operands)
        self._params = self._signature.param_defaults | arguments.others
        self._kept = [*self._listed, *self._params]
        self._probe = self._with_dimensions(operands)
        self._with_domains()
        search, names = LimitSearch(self._probe), names_of(x.dims for x in self._probe.operands)
        self._limits = search.limits([name for name in names if name not in (*self._kept, LEADING)])
        self._probe = search.probe

    def _operand(self, name: str, dtype: dtypes.DType) -> Operand:
        operand = self._users.get(name, Operand(name))
        if operand.dtype is not None and operand.dtype != dtype:
            raise TypeError(
                f"{self._name}: {name} is declared as {operand.dtype}, but its example is {dtype}."
            )
        if dtype == dtypes.BOOL and operand.role == "value":
            return operand._replace(role="mask")
        return operand if dtype == self._dtype and operand.role != "index" else operand._replace(dtype=dtype)

    def _with_dimensions(self, operands: Sequence[Operand]) -> Probe:
        search = tied(*self._example(operands), self._kept)
        self._untried = [
            f"`{operands[i].name}` and `{operands[j].name}` always had the same size along axis {axis}, as "
            "in the examples"
            for (i, axis), (j, _) in search.rejoined
        ]
        return renamed(search.probe, final_names(search.probe, [*search.probe.sizes, *self._signature.names]))

    def _example(self, operands: Sequence[Operand]) -> tuple[Probe, list[Axis]]:
        """The examples' call, in which the axes that the user has not named have a name for each size."""
        pairs = list(zip(operands, self._layouts, strict=True))
        counts = {name: (n,) for name, n in self._params.items() if type(n) is int}
        shown = [(x.name, x.dims, layout.shape) for x, layout in pairs if x.dims is not None]
        try:
            whole = sizes_of(
                shown, {n: counts[n] for n in names_of(x[1] for x in shown) if n in counts}, self._listed
            )
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from None
        sizes = {name: prod(size) for name, size in whole.items()}
        by_size = {n: name for name, n in reversed(sizes.items()) if name != LEADING}
        are_fixed = sum(x.numel() for x in self._weights.values()) <= _MOST_FIXED_WEIGHTS

        in_weights = {n for x in self._weights.values() for n in x.shape}

        def dim(operand: Operand, shape: Shape, axis: int) -> Dim:
            size = shape[axis]
            if operand.name in self._weights and (are_fixed or self._values_of(operand)):
                return Dim(str(size))
            # Channels, which would keep a side of that length from being made small.
            if are_fixed and axis == 1 and len(shape) > 3 and size in in_weights:
                sizes[f"{FOUND}{size}c"] = size
                return Dim(f"{FOUND}{size}c")
            sizes.setdefault(by_size.setdefault(size, f"{FOUND}{size}"), size)
            return Dim(by_size[size])

        named = [
            x._replace(dims=tuple(dim(x, y.shape, axis) for axis in range(len(y.shape))))
            if x.dims is None
            else x
            for x, y in pairs
        ]
        named = [self._with_hints(x, by_size) for x in named]
        for each in (name for x in named if x.domain for name in Dim(x.domain).names):
            if each not in (*sizes, *counts):
                raise unknown_name(f"dimension or parameter of {self._name}", each, [*whole, *counts])
        axes = [(i, axis) for i, x in enumerate(operands) for axis in range(len(x.dims or ()))]
        reference = TorchReference(self._function, self._signature, [x.dtype for x in self._layouts])
        rank = max(len(whole.get(LEADING, ())), 1)
        zeros = [name for name, x in self._tensors.items() if domains.has_no_count(x)]
        return Probe(reference, self._params, named, sizes, rank, zeros), axes

    def _values_of(self, operand: Operand) -> Any:
        x = self._weights.get(operand.name)
        return None if x is None or isinstance(x, nn.Parameter) else domains.of_buffer(x)

    def _with_hints(self, operand: Operand, by_size: Mapping[int, str]) -> Operand:
        """What its example shows, and the first calls may need."""
        x = self._tensors[operand.name]
        if operand.values or operand.role not in ("value", "mask"):
            return operand
        if operand.name.endswith("running_var"):
            return operand._replace(values="positive")
        if values := self._values_of(operand):
            return operand._replace(values=values)
        if (end := domains.offsets_end(x)) in by_size:
            return operand._replace(
                role="index", is_offsets=True, domain=by_size[end], dtype=dtypes.as_dtype(x.dtype)
            )
        return operand

    def _with_domains(self) -> None:
        shown = zip(self._probe.operands, self._layouts, strict=True)
        whole = sizes_of(
            ((x.name, x.dims or (), y.shape) for x, y in shown),
            {name: (n,) for name, n in self._probe.sizes.items() if name in self._params},
        )
        sizes, floats = {name: prod(size) for name, size in whole.items()}, []
        for i, (x, example) in enumerate(zip(self._probe.operands, self._tensors.values(), strict=True)):
            dtype = self._layouts[i].dtype
            if x.values or x.domain or x.role not in ("value", "index"):
                continue
            if dtype in _INDEX_DTYPES or x.role == "index":
                found = domains.with_integer_domain(self._probe, i, example, sizes)
                if found.role == "index" and not found.domain:
                    raise ValueError(
                        f"{self._name}: labkit could not infer the valid range of {x.name}. Give its domain "
                        f"in `inputs`, as in '{x.name}:index(n)'."
                    )
                self._probe = self._probe.with_operand(
                    i, found._replace(dtype=dtype) if found.domain else found
                )
            elif dtype in dtypes.FLOATS:
                floats.append(i)
        self._probe = domains.with_float_domains(self._probe, floats)

    def definition(self, more: Mapping[str, Any]) -> TorchDefinition:
        operands, count, mutated = self._probe.operands, len(self._probe.run().results), self._probe.mutated()
        if not count and not mutated:
            raise TypeError(
                f"{self._name}: the reference returns no tensor, and writes to none of its inputs."
            )
        takes = "floats" if self._dtype in dtypes.FLOATS_BUT_FP8 else self._dtype
        outputs = [f"out{i}" if count > 1 else "out" for i in range(count)]
        values = {x.name: x.values for x in operands if x.values}
        options = {"outputs": outputs, "mutates": mutated, "dtypes": takes, **more, "values": values}
        text = " ".join(map(spelled_operand, operands))
        plain = declare(self._name, inputs=text, reference=self._inputs_first(), **options).definition
        if (named := [x.name for x in plain.outputs if x.mutated]) != mutated or len(
            plain.outputs
        ) != count + len(mutated):
            raise ValueError(
                f"{self._name}: the reference returns {count} tensors and mutates {mutated}, "
                f"but {len(plain.outputs) - len(named)} and {named} are declared."
            )
        if any(
            x.ulp == AUTO or (isinstance(x.ulp, Mapping) and AUTO in x.ulp.values()) for x in plain.outputs
        ):
            self._require_bounds()
        facts = {each.name: getattr(plain, each.name) for each in fields(plain)}
        signature = Signature(self._name, self._arguments.parameters, plain.signature.inputs)
        facts |= {
            "reference": self._function,
            "signature": signature,
            "parameters": replace(plain.parameters, dtype="", usual=self._arguments.others),
            "usual_dtypes": () if "dtypes" in more else (self._dtype,),
        }
        if buffers := [name for name, x in self._weights.items() if not isinstance(x, nn.Parameter)]:
            floats = (name for name, x in self._tensors.items() if x.is_floating_point())
            facts["usual_wrt"] = tuple(name for name in floats if name not in buffers)
        limits = {name: x for name, x in self._limits.items() if name not in self._listed}
        return TorchDefinition(
            **facts, examples=self._layouts, probe=self._probe, limits=limits, untried=self._untried
        )

    def _require_bounds(self) -> None:
        """Raises now if an op has no rule, or if the rules do not give what PyTorch does."""
        bounds = self._probe.bounds(self._probe.arrays())
        for x, plain in zip(bounds, self._probe.run().results, strict=False):
            if differs_from_plain(x, plain.content.numpy()):
                raise TraceError(
                    f"{self._name}: labkit's own evaluation of the reference differs from PyTorch's float64 "
                    "result, so no bound can be derived. Give `ulp` a number."
                )

    def _inputs_first(self) -> Callable[..., Any]:
        """For `declare`, which reads the parameters off a function."""

        def function() -> None: ...

        parameters = sorted(self._arguments.parameters, key=lambda p: p.name not in self._tensors)
        function.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
        return function


def _layout(x: torch.Tensor) -> Layout:
    return Layout(dtypes.as_dtype(x.dtype), tuple(x.shape), x.stride())

"""An op that is declared by its dimensions and its reference."""

import inspect
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from math import isfinite, prod
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn

import numpy as np

from labkit import dtypes
from labkit.api.definition import OpDefinition
from labkit.api.examples import Examples
from labkit.api.fp8_casts import with_own_casts
from labkit.api.gathers import Gather, find_gathers
from labkit.api.index_probe import IndexProbe
from labkit.api.recording import Recording
from labkit.api.reference_cost import ReferenceCost
from labkit.api.reference_products import count_products
from labkit.dtypes import DType
from labkit.layout import Layout
from labkit.spec.call import Call, CallOperand, CallOutput, Params
from labkit.spec.constraints import is_structured, require_drawable
from labkit.spec.contract import Contract, Output
from labkit.spec.dimensions import (
    LEADING,
    Dim,
    Domain,
    Listed,
    Sizes,
    names_of,
    plain_sizes,
    shape_of,
    sizes_of,
)
from labkit.spec.signature import PROMOTED, dims_in_cases
from labkit.trace.nodes import Traced

Work = Callable[..., float]  # of dimensions, parameters and `itemsize`, by name
# From a call's operands, its inputs, its parameters and its sizes, to the operands with their domains.
WithIndices = Callable[[list[CallOperand], Sequence[Any], Params, Sizes], list[CallOperand]]


class _Resolved(NamedTuple):
    examples: Examples
    # None if the reference takes no small case. Every output then has a bound, and no forecast shape.
    recording: Recording | None
    gathers: Callable[[], Mapping[int, Gather] | None]  # None: only a probe of each call can tell


@dataclass(frozen=True, eq=False)
class ReferenceDefinition(OpDefinition):
    flops: Work | None = None
    bytes: Work | None = None
    sizes: Listed = field(default_factory=dict)
    canonical: Callable[..., Any] | None = None
    why_no_kernel = "It is declared by its reference alone."

    def trace(self, inputs: Sequence[Traced], params: Params) -> NoReturn:
        raise TypeError(f"{self.name} is declared by its reference alone. Give check or sweep an impl of it.")

    def resolve(self, params: Params) -> Contract:
        operands = self._supplied(params)
        given = {**self.parameters.usual, **params}
        examples = Examples(self, self._apply_reference, operands, given, self.sizes)
        resolved = _Resolved(examples, None, lambda: None)
        for sizes in examples.prime_sizes():
            with suppress(Exception):  # a user's reference may raise anything
                gathers = cache(partial(self._gathers, examples, sizes))
                resolved = _Resolved(examples, examples.record(sizes), gathers)
                break
        return self._contract(
            operands,
            partial(self._infer, resolved),
            broadcasts=False,
            by_rows=True,
            has_run=bool(resolved.recording),
            sizes=self.sizes,
            cost=ReferenceCost(examples),
        )

    def _gathers(self, examples: Examples, sizes: Mapping[str, int]) -> Mapping[int, Gather] | None:
        inputs = [x for x in self.signature.inputs if x.role != "fill"]
        indices = [x for x in inputs if x.role == "index" and (x.domain or not callable(x.values))]
        bounds = [Dim(x.domain or "").names for x in indices]
        if all(x.dims is not None for x in inputs) and all(
            each and set(each) <= sizes.keys() for each in bounds
        ):
            with suppress(Exception):  # it counts on what the arrays hold
                return find_gathers(*examples.call(sizes), self.signature.inputs, sizes)
        return None

    def _infer(self, resolved: _Resolved, operands: Sequence[Any], params: Params) -> Call:
        call = self.described(operands, params, partial(self._with_indices, resolved))
        sizes = _sizes_in_case(call)
        call = call._replace(products=partial(count_products, resolved.examples, call, sizes))
        return _as_recorded(call, resolved.recording, sizes) if resolved.recording else call

    def described(self, operands: Sequence[Any], params: Params, with_indices: WithIndices) -> Call:
        """As far as the declaration tells."""
        if missing := [x for x in self.signature.params if x not in {**self.signature.defaults, **params}]:
            raise TypeError(f"{self.name}: {missing[0]} has no default. Give its values in `params`.")
        inputs, all_params = self.signature.complete(operands, params)
        sizes, promoted = self._sizes(inputs, all_params), self._promoted(inputs)
        numbers = zip(self.signature.input_names, inputs, strict=True)
        known = {
            **{name: x for name, x in numbers if not isinstance(x, Layout)},
            **all_params,
            **plain_sizes(sizes),
        }
        described = [
            CallOperand(
                spec.name,
                spec.role,
                x if isinstance(x, Layout) else None,
                share_read=spec.role != "like",
                declared=spec.in_call(params),
                known=known,
            )
            for spec, x in zip(self.signature.inputs, inputs, strict=True)
        ]
        if any(x.role == "index" and x.layout for x in described):
            described = with_indices(described, inputs, all_params, sizes)
        supplied = tuple(x for x in described if x.name not in params)
        counts = {name: (int(n),) for name, n in all_params.items() if isinstance(n, Integral)}
        outputs = tuple(self._in_call(x, supplied, {**counts, **sizes}, promoted) for x in self.outputs)
        work = partial(self._work, sizes=sizes, others={**all_params, "itemsize": promoted.itemsize})
        if any(x.layout and x.layout.dtype.kind == "c" for x in supplied):  # they carry no bound
            outputs = tuple(x._replace(auto=False) for x in outputs)
        call = Call(supplied, outputs, promoted, self._apply_reference, by_rows=True, sizes=sizes)
        return call._replace(
            flops=work(self.flops), declared_bytes=work(self.bytes), canonical=self.canonical
        )

    def _apply_reference(self, inputs: Sequence[Any], params: Params) -> tuple[Any, ...]:
        """The reference may write to the inputs that the op mutates."""
        assert self.reference is not None
        mutated = [x.name for x in self.outputs if x.mutated]
        pairs = zip(self.signature.input_names, inputs, strict=True)
        args, keywords = self.signature.arrange([x.copy() if n in mutated else x for n, x in pairs], params)
        # NumPy warns of the mean of an empty row.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            try:
                result = self.reference(*args, **keywords)
            except IndexError as error:
                for each in (x.in_call(params) for x in self.signature.inputs if x.ignore is not None):
                    error.add_note(
                        f"{each.name} also holds {each.ignore}, which the reference must pass over."
                    )
                raise
        names = [x.name for x in self.outputs]
        if isinstance(result, tuple) and not names[0]:
            raise TypeError(
                f"{self.name}: the reference returns a tuple. "
                "Name its parts, as in outputs='y[rows, d] mean[rows]:float32'."
            )
        results = result if isinstance(result, tuple) else () if result is None else (result,)
        if len(results) != len(names) or any(x is None for x in results):
            wanted = ", ".join(names) or "an array"
            raise TypeError(f"{self.name}: the reference must return {wanted}, but gives {_kinds(results)}.")
        return results

    def _sizes(self, inputs: Sequence[Any], params: Params) -> Sizes:
        """Where nothing is derived from them, arrays may differ from their dimensions, and be broadcast."""
        pairs = zip(self.signature.inputs, inputs, strict=True)
        arrays = [(x.name, x.dims, np.shape(given)) for x, given in pairs if x.dims is not None]
        given = {name: params[name] for name in self.parameters.sizes}
        for name, size in given.items():
            if not isinstance(size, Integral) or int(size) < 0:
                raise TypeError(f"{self.name}: {name} is a size, so it must be a whole number, not {size!r}.")
        shown = {name: (int(given[name]),) for name in names_of(x[1] for x in arrays) if name in given}
        try:
            sizes = sizes_of(arrays, shown, self.sizes)
        except ValueError as error:
            is_constrained = self.sizes or given or any(map(is_structured, self.signature.inputs))
            if self.flops or self.bytes or self.outputs[0].name or is_constrained:
                raise ValueError(f"{self.name}: {error}") from None
            return {}
        for name, size in (given | plain_sizes(sizes)).items():
            if size not in self.sizes.get(name, [size]):
                raise ValueError(
                    f"{self.name} is defined for {name} in {list(self.sizes[name])}, not {size}."
                )
        return sizes

    def _promoted(self, inputs: Sequence[Any]) -> DType:
        """Operands with a dtype of their own count only if there are no others."""
        pairs = zip(self.signature.inputs, inputs, strict=True)
        arrays = [(spec, x.dtype) for spec, x in pairs if isinstance(x, Layout)]
        for spec, dtype in arrays:
            if spec.dtype is not None and dtype != spec.dtype:
                raise TypeError(f"{self.name}: {spec.name} is declared as {spec.dtype}, not {dtype}.")
        numbers = [(spec, dtype) for spec, dtype in arrays if spec.role in PROMOTED] or arrays[:1]
        free = [dtype for spec, dtype in numbers if spec.dtype is None]
        return dtypes.common(*(free or [dtype for _, dtype in numbers]))

    def _in_call(
        self, output: Output, operands: Sequence[CallOperand], sizes: Sizes, promoted: DType
    ) -> CallOutput:
        if output.mutated:
            layouts = {x.name: x.layout for x in operands if x.layout}
            if output.name not in layouts:
                raise TypeError(f"{self.name} mutates {output.name}, which must therefore be an array.")
            layout = layouts[output.name]
            made = output.in_call(layout.dtype, layout.shape, promoted)
            return made._replace(written_to=list(layouts).index(output.name))
        if unknown := [name for name in names_of([output.dims]) if name not in sizes]:
            raise TypeError(f"{self.name}: {unknown[0]} sizes {output.name}, so it must be a whole number.")
        shape = None if output.dims is None else shape_of(output.dims, sizes)
        if min(shape or (0,)) < 0:
            raise ValueError(f"{self.name}: {output.name} would have the shape {shape}.")
        made = output.in_call(promoted if output.dtype is None else output.dtype, shape, promoted)
        return made._replace(is_open=shape is None)

    def _work(self, function: Work | None, sizes: Sizes, others: Params) -> int | None:
        """The function counts for one entry of the leading dimensions."""
        if function is None:
            return None
        known = {**others, **plain_sizes(sizes)}
        parameters = inspect.signature(function).parameters
        takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        amount = function(**{name: x for name, x in known.items() if takes_all or name in parameters})
        if not isinstance(amount, Real) or not isfinite(amount) or amount < 0:
            raise TypeError(f"{self.name}: flops and bytes must give a number, 0 or more, not {amount!r}.")
        return round(float(amount)) * prod(sizes.get(LEADING, ()))

    def _with_indices(
        self,
        resolved: _Resolved,
        operands: list[CallOperand],
        inputs: Sequence[Any],
        params: Params,
        sizes: Sizes,
    ) -> list[CallOperand]:
        if sizes and (gathers := resolved.gathers()) is not None:
            return self.with_domains(operands, sizes, gathers)
        reference = partial(self._apply_reference, params=params)
        probe = IndexProbe(reference, self.signature.inputs, inputs, _fixed(operands, resolved.examples))
        bounds = {**operands[0].known, **probe.sizes, **plain_sizes(sizes)}
        counts = [value for value in params.values() if isinstance(value, int)]
        return self._within(operands, bounds, probe.shares_read(), partial(probe.domain, counts=counts))

    def with_domains(
        self, operands: list[CallOperand], sizes: Sizes, gathers: Mapping[int, Gather]
    ) -> list[CallOperand]:
        """Where each index declares its own."""
        bounds = operands[0].known
        whole = {**{name: (bounds[name],) for name in self.parameters.sizes}, **sizes}
        return self._within(operands, bounds, {i: gather.share_read(whole) for i, gather in gathers.items()})

    def _within(
        self,
        operands: list[CallOperand],
        bounds: Params,
        shares: Mapping[int, float],
        probed: Callable[[int], Domain] | None = None,
    ) -> list[CallOperand]:
        """With each index's domain, and the share that is read of each array that one gathers from."""
        for i, spec in enumerate(self.signature.inputs):
            operand = operands[i]
            if i in shares:
                operands[i] = operand._replace(share_read=shares[i] * operand.share_read)
            elif spec.role == "index" and operand.layout:
                if spec.domain:
                    domain = Domain(operator.index(Dim(spec.domain).size(bounds)), strict=True)
                elif probed and not callable(spec.values):
                    domain = probed(i)
                else:
                    continue
                try:
                    require_drawable(spec, operand.layout, domain.size)
                except ValueError as error:
                    raise ValueError(f"{self.name}: {error}") from None
                operands[i] = operand._replace(domain=domain, gathers=bool(shares))
        return operands


def _fixed(operands: Sequence[CallOperand], examples: Examples) -> dict[int, np.ndarray]:
    """Values for the structured inputs, by position."""
    if not any(is_structured(x.declared) for x in operands):
        return {}
    known, fixed = dict(operands[0].known), {}
    for i, x in enumerate(operands):
        if x.layout and is_structured(x.declared):
            with suppress(Exception):  # and so will the draw of the case
                fixed[i] = examples.array(x.declared, x.layout.shape, known)
        if x.layout:
            known.setdefault(x.name, fixed.get(i, np.broadcast_to(1, x.layout.shape)))
    return fixed


def _sizes_in_case(call: Call) -> Sizes:
    all_dims = dims_in_cases([x.declared for x in call.arrays])
    layouts = [x.layout for x in call.operands if x.layout]
    try:
        return sizes_of((("", dims, x.shape) for dims, x in zip(all_dims, layouts, strict=True)), call.sizes)
    except ValueError:  # an array is broadcast
        return {}


def _as_recorded(call: Call, recording: Recording, sizes: Sizes) -> Call:
    """With the shapes, the cost and the exactness that the reference has shown."""
    all_dims = dims_in_cases([x.declared for x in call.arrays])

    def output(number: int, x: CallOutput) -> CallOutput:
        dims = recording.dims(number, [dim for dims in all_dims for dim in dims]) if x.is_open else None
        if dims is not None and sizes.keys() >= set(names_of([dims])):
            x = x._replace(shape=shape_of(dims, sizes))
        return x.as_exact(recording.history(number).picks_zeros) if recording.is_exact(number, call) else x

    if recording.has_fp8 and call.reference:
        call = call._replace(reference=partial(with_own_casts, call.reference))
    largest = recording.largest_step({name: prod(size) for name, size in sizes.items()})
    return call._replace(
        outputs=tuple(output(*each) for each in enumerate(call.outputs)),
        largest_step=largest,
        is_exact_on=partial(_is_exact_on, call),
    )


def _is_exact_on(call: Call, inputs: Sequence[Any], params: Params, number: int) -> bool:
    reference = call.reference
    assert reference
    try:
        recording = Recording(lambda given: reference(given, params), inputs, {})
    except Exception:  # a path that takes plain arrays alone, and could carry no bound either
        return True
    return recording.is_exact(number, call)


def _kinds(results: Sequence[Any]) -> str:
    return ", ".join("None" if x is None else "an array" for x in results) or "None"

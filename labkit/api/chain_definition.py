"""An op that is a function made of other ops. What it takes is found by tracing small calls."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from math import prod
from traceback import extract_tb
from typing import Any, NamedTuple

import labkit
from labkit import dtypes
from labkit.api.traced_definition import TracedDefinition, outputs_of, steps_called
from labkit.dtypes import DType
from labkit.errors import TraceError
from labkit.layout import Layout, Shape, dense_strides
from labkit.numerics.bounds.rounding import as_stored
from labkit.spec.call import Call, Params, Rounding
from labkit.spec.contract import AUTO, RANKS, REFUSALS, Contract, Parameters
from labkit.spec.dimensions import ANY_SIZE, LEADING, Dim, Domain, Sizes, names_of, shape_of, sizes_of
from labkit.spec.signature import Operand
from labkit.trace.backward import ChainCall, differentiating
from labkit.trace.exact import exact
from labkit.trace.footprint import shares_read
from labkit.trace.formula import Derivative, check_role, keep_wide, steps_in_order
from labkit.trace.nodes import Argument, Traced, arguments_behind, stand_ins
from labkit.trace.reduced import Reduced
from labkit.trace.refusals import name_line
from labkit.trace.step_references import StepReferences
from labkit.trace.tracing import call_traced
from labkit.trace.views import moves_elements

_SAMPLE_DTYPES = {"mask": dtypes.BOOL, "index": dtypes.INT64}
ROWS = (Dim(LEADING), Dim("d"))  # of an operand that nothing is said of, in a chain that reduces
_GUESSES = (ROWS, ROWS[:1], ROWS[1:])
_MOST_GUESSED = 4
_DIVISIBLE = 2**8 * 3 * 5 * 7  # a size that any usual reshape takes. A trace has no memory behind it


class _Attempt(NamedTuple):
    error: Exception | None
    revised: list[Operand]  # as the steps have asked for them
    reduces: bool
    moves: bool  # it has views
    rank: int
    results: int
    steps: list[tuple[Parameters, Params]]  # the ops that it has called


@dataclass(frozen=True, eq=False)
class ChainDefinition(TracedDefinition):
    function: Callable[..., Any]
    wide: bool
    derivative: Derivative | None = None  # in place of its steps'
    by_rows: bool = False  # it is checked as a chain that reduces is, even if it does not
    pointwise: bool = False  # as in its contract, and so is the next
    special_rows: str = ""

    def resolve(self, params: Params) -> Contract:
        given = {**self.parameters.usual, **params}
        found = self._first_taken(given, self._supplied(params))
        operands = self._with_dimensions(found, given) if found.reduces else found.revised
        return self._contract(
            operands,
            partial(self._infer, operands),
            parameters=self._with_handed_on(found.steps, self.signature.param_defaults | given),
            rank=found.rank,
            limits=self._limits(operands, given, found.rank) if found.moves else {},
            by_rows=found.reduces,
            pointwise=self.pointwise,
            special_rows=self.special_rows,
        )

    def _with_dimensions(self, found: _Attempt, params: Params) -> list[Operand]:
        """Those with none are rows if they can be, else a value for each row, or one for each column."""
        arrays = [x for x in found.revised if x.role != "fill"]
        unknown = [x.name for x in arrays if x.dims is None]
        choices = sorted(
            product(_GUESSES, repeat=min(len(unknown), _MOST_GUESSED)), key=lambda c: -c.count(ROWS)
        )
        guesses = (dict(zip(unknown, choice, strict=False)) for choice in choices)
        candidates = [
            [x._replace(dims=guess.get(x.name, ROWS)) if x.name in unknown else x for x in found.revised]
            for guess in guesses
            if ROWS in guess.values() or len(unknown) < len(arrays)
        ]
        # Sizes that all differ, so that nothing broadcasts by chance.
        sizes = tuple(n * (_DIVISIBLE if found.moves else 1) for n in range(5, 5 + max(2, found.rank)))
        attempts = (self._try(each, params, sizes) for each in candidates)
        fitting = (each for each, attempt in zip(candidates, attempts, strict=True) if not attempt.error)
        return next(fitting, candidates[0] if candidates else found.revised)

    def _limits(self, operands: Sequence[Operand], params: Params, rank: int) -> dict[str, range]:
        """The multiples that its halves, pairs and groups ask for."""
        shape, limits = (_DIVISIBLE,) * max(rank, 2), {}
        settled: dict[str, Shape] = {}
        for name in names_of(x.dims for x in operands):
            count = len(shape) - 1 if name == LEADING else 1
            for step in (
                n for n in range(1, 2 if name == LEADING else _DIVISIBLE + 1) if _DIVISIBLE % n == 0
            ):
                tried = [{**settled, name: (step * n,) * count} for n in (11, 13)]
                if not any(self._try(operands, params, shape, sizes).error for sizes in tried):
                    settled, limits[name] = tried[0], ANY_SIZE[::step]
                    break
        return {name: sizes for name, sizes in limits.items() if sizes.step > 1}

    def result_count(self) -> int:
        """In a small call, which gives 1 to each parameter that needs a value. 0 if that is refused."""
        known = {*self.signature.defaults, self.parameters.dtype}
        params = {name: 1 for name in self.signature.params if name not in known}
        return self._first_taken({**params, **self.parameters.usual}, self._supplied({})).results

    def _reduces(self, roots: Sequence[Traced]) -> bool:
        has_reduction = any(isinstance(step, Reduced) for step in steps_in_order(roots))
        return self.by_rows or has_reduction or moves_elements(roots)

    def _first_taken(self, params: Params, operands: list[Operand]) -> _Attempt:
        """An operand that was given no role or dimensions takes those that its steps ask for."""
        errors = []
        for size, rank in product((3, _DIVISIBLE), RANKS):
            attempt = self._try(operands, params, (size,) * rank)
            while attempt.revised != operands:
                operands = attempt.revised
                attempt = self._try(operands, params, (size,) * rank)
            if not attempt.error:
                return attempt
            errors.append(attempt.error)
        if all(isinstance(error, TraceError) for error in errors):
            raise errors[-1]
        return attempt

    def _with_handed_on(self, steps: Sequence[tuple[Parameters, Params]], given: Params) -> Parameters:
        """A parameter that it hands on to a step is tried at that step's values."""
        own = self.parameters
        for step, passed in steps:
            handed_on = {name for name in passed if name in given and passed[name] is given[name]}
            varied = [x for x in step.varied if x.keys() <= handed_on and x not in own.varied]
            own = replace(own, varied=[*own.varied, *varied])
            if step.start in handed_on:
                own = replace(own, start=step.start)
            if step.huge.keys() & handed_on:
                own = replace(own, huge=step.huge)
        return own

    def _try(
        self, operands: Sequence[Operand], params: Params, shape: Shape, given: Sizes | None = None
    ) -> _Attempt:
        samples = [3 if x.role == "fill" else _sample(x, shape, given or {}) for x in operands]
        if self.parameters.dtype:
            params = {self.parameters.dtype: "float32", **params}
        traced: list[Traced] = []
        roots: Sequence[Traced] = ()
        steps: list[tuple[Parameters, Params]] = []
        error, token = None, steps_called.set(steps)
        try:
            inputs, params = self.signature.complete(samples, params)
            traced = stand_ins(inputs)
            roots = self.trace(traced, params)
        except REFUSALS as refusal:
            error = refusal
        finally:
            steps_called.reset(token)
        named = dict(zip(self.signature.input_names, traced, strict=False))
        revised = [_as_asked(x, named.get(x.name), bool(error)) for x in operands]
        return _Attempt(
            error, revised, self._reduces(roots), moves_elements(roots), len(shape), len(roots), steps
        )

    def _refined(
        self,
        call: Call,
        resolved: Sequence[Operand],
        traced: Sequence[Traced],
        roots: Sequence[Traced],
        params: Params,
    ) -> Call:
        if self._reduces(roots):
            call = self._by_rows(call, self._declared(call, resolved, params), roots)
            call = call._replace(shares_needed=cache(partial(shares_read, traced, roots)))
        if self.reference is not None:
            return call
        has_bound = call.by_rows or any(x.auto for x in call.outputs)
        by_steps = partial(self.by_steps, traced)
        return (
            call._replace(reference=by_steps)
            if has_bound
            else call._replace(reference=None, by_steps=by_steps)
        )

    def _by_rows(self, call: Call, declared: Mapping[str, Operand], roots: Sequence[Traced]) -> Call:
        """As a declared op's call: operands have dimensions, and lie nowhere in the result."""
        operands = [x._replace(axes=None, declared=declared.get(x.name, x.declared)) for x in call.operands]
        arrays = [(x.name, x.declared.dims or (), x.layout.shape) for x in operands if x.layout]
        sizes: Sizes = {}
        with suppress(ValueError):  # they may be broadcast
            sizes = sizes_of(arrays)
        last_sizes = {dims[-1].text: shape[-1:] for _, dims, shape in reversed(arrays) if dims and shape}
        for i, operand in enumerate(operands):
            if size := {**last_sizes, **sizes}.get(operand.declared.domain or "?"):
                operands[i] = operand._replace(domain=Domain(prod(size), strict=True))
        promoted, each = _precision(call, roots), self.outputs[0]
        each = each._replace(ulp=each.ulp or AUTO) if self.reference is None else each
        outputs = outputs_of(each, roots, promoted)
        largest = max(prod(step.shape) for step in (*roots, *steps_in_order(roots)))
        return Call(
            tuple(operands),
            outputs,
            promoted,
            call.reference,
            by_rows=True,
            sizes=sizes,
            largest_step=largest,
        )

    def _declared(self, call: Call, resolved: Sequence[Operand], params: Params) -> dict[str, Operand]:
        return {x.name: x.in_call(params) for x in resolved}

    def by_steps(
        self, like: Sequence[Traced], inputs: Sequence[Any], params: Params, rounding: Rounding = as_stored
    ) -> tuple[Any, ...]:
        """The inputs' floats are widened, so `like` has their dtypes, and the numbers as they were given."""
        traced = [
            replace(x, shape=given.shape) if isinstance(x, Argument) else x
            for x, given in zip(like, inputs, strict=True)
        ]
        references = StepReferences(inputs, rounding)
        return tuple(references.value(root, is_result=True) for root in self.trace(traced, params))

    def _traced_with(self) -> tuple[Any, ...]:
        return self.function, self.derivative

    def _require_same_defaults(self) -> None:
        """Calls are bound with those that the function had when it was fused."""
        now = inspect.signature(self.function).parameters
        for name, default in self.signature.defaults.items():
            if name in now and exact(now[name].default) != exact(default):
                raise TraceError(f"{self.name}: the default of {name} has been replaced. Call lk.fuse again.")

    def trace(self, inputs: Sequence[Traced], params: Params) -> tuple[Traced, ...]:
        self._note(params)
        if self.signature.defaults:
            self._require_same_defaults()
        for spec, operand in zip(self.signature.inputs, inputs, strict=True):
            for argument in arguments_behind(operand) if spec.dims is not None else ():
                argument.declared = argument.declared or spec.in_call(params)
            check_role(self.name, spec, operand)
            if spec.role == "mask" and isinstance(operand, Argument):
                operand.is_mask = operand.kind != "b"
        args, keywords = self.signature.arrange(inputs, params)
        already_wide = keep_wide.get()
        token = keep_wide.set(self.wide or already_wide)
        try:
            result = call_traced(self.function, args, keywords)
        except (TypeError, AttributeError) as error:
            raise _with_line(error) from error.__cause__
        finally:
            keep_wide.reset(token)
        roots = result if isinstance(result, tuple) and result else (result,)
        if others := [type(root).__name__ for root in roots if not isinstance(root, Traced)]:
            raise TraceError(f"{self.name} must return a traced value or a tuple of them, not {others[0]}.")
        roots = roots if already_wide else tuple(x.as_rounded() for x in roots)
        if self.derivative and differentiating.get():
            return ChainCall(self.signature, self.derivative, inputs, params, roots).results()
        return roots


def _sample(operand: Operand, shape: Shape, given: Sizes) -> Layout:
    if operand.dims is not None:
        sizes = {name: shape[:-1] if name == LEADING else shape[-1:] for name in names_of([operand.dims])}
        shape = shape_of(operand.dims, {**sizes, **given})
    return Layout(_SAMPLE_DTYPES.get(operand.role, dtypes.FLOAT32), shape, dense_strides(shape))


def _as_asked(operand: Operand, node: Traced | None, was_refused: bool) -> Operand:
    if not isinstance(node, Argument):
        return operand
    if was_refused and operand.role == "value":
        operand = operand._replace(role=node.asked_role or operand.role)
    if operand.dims is None and (asked := node.declared) and asked.dims != ROWS:
        operand = operand._replace(dims=asked.dims, domain=asked.domain, ignore=asked.ignore)
    return operand


def _precision(call: Call, roots: Sequence[Traced]) -> DType:
    """The operands' dtype, but float64 only if no step computes in less."""
    given = call.numbers
    floats = [dtype for dtype in given if dtypes.kind(dtype) in "fc"]
    steps = [step.dtype for step in steps_in_order(roots) if step.dtype in dtypes.FLOATS]
    promoted = dtypes.common(*(floats or steps or given or [call.promoted]))
    is_mixed = promoted == dtypes.FLOAT64 and any(dtype != promoted for dtype in steps)
    return dtypes.FLOAT32 if is_mixed else promoted


def _with_line(error: Exception) -> Exception:
    """Other libraries refuse a traced value in their own words, which name its class and not the line."""
    classes = ("Argument", "Applied", "Reduced", "Scalar", "Expanded", "Positions", "View", "Concatenated")
    if isinstance(error, TraceError) or not any(f"{name}'" in str(error) for name in classes):
        return error
    _, own, *inner = extract_tb(error.__traceback__)  # past `trace` and `call_traced`
    last = [frame for frame in inner if frame.filename == inner[0].filename][-1] if inner else own
    line = name_line(last.filename, last.lineno or 0)
    if (method := getattr(error, "name", None)) in dir(labkit):
        return TraceError(f"A traced value has no method {method}. Write lk.{method}(x, ...).{line}")
    return TraceError(f"Only labkit's ops and operators can be traced, and this is neither ({error}).{line}")

"""The ways to declare an op: by a C++ expression, by a chain of other ops, or by a reference alone."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from labkit import dtypes as table
from labkit.api.chain_definition import ChainDefinition
from labkit.api.definition import OpDefinition
from labkit.api.help import help_text
from labkit.api.op import Op
from labkit.api.reference_definition import ReferenceDefinition, Work
from labkit.api.traced_definition import FormulaDefinition
from labkit.backends.launch import Launch
from labkit.dtypes import DType, DTypeLike, DTypesLike
from labkit.errors import unknown_name
from labkit.spec.constraints import CONSTRAINTS, named_by, require_mapping
from labkit.spec.contract import Output, Parameters
from labkit.spec.dimensions import LEADING, Dim, Listed, names_of, open_names
from labkit.spec.signature import ARITHMETIC, PROMOTED, Operand, Signature, parse_inputs, parse_operands
from labkit.spec.size_rules import SizesLike, read_sizes
from labkit.spec.tolerance import Allowance, Budget, dtypes_in, with_tolerances
from labkit.trace.formula import Derivative, Formula

_Parameter = inspect.Parameter


def elementwise(
    name: str,
    expression: str,
    *,
    inputs: str | Sequence[str],
    reference: Callable[..., Any],
    out_dtype: DTypeLike | Callable[[DType], DTypeLike] | None = None,
    dtypes: DTypesLike = "real",
    ulp: Budget = 0,
    atol: Allowance = 0,
    promote: Callable[[DType], DTypeLike] | None = None,
    header: str = "",
    derivative: Derivative | None = None,
) -> Op:
    """Make an elementwise op, with a kernel, from a C++ expression.

    The op takes any layout, and can be called, checked, timed and fused like a built-in.

    Args:
        name: The op's name in verdicts and rows.
        expression: C++ for one element, as in `"x < T(0) ? T(0) : x"`. The inputs have the compute type `T`,
            which is `float` for 16-bit floats. `Stored` is the type before that widening. The value is
            rounded once, when it is stored. `a * b + c` is never contracted, so write `fma` if you want it.
        inputs: The inputs' names, each with an optional role, as in `"x mask:mask value:fill"`. An op with
            two arithmetic inputs also gets an `axis` argument, like `lk.add`.
        reference: The same function in NumPy. It gets floats in a wider dtype, and integers as they are.
        out_dtype: The result's dtype, a function from the promoted dtype to it, or `"given"` to add an
            argument called `dtype`.
        dtypes: The dtypes that the op computes in: a list, or `"all"`, `"real"`, `"floats"`, `"integers"` or
            `"complex"`.
        ulp: The error that `lk.check` allows: a number, `"auto"`, or a dict by dtype, as in
            `{"float16 bfloat16": 1, "float32": 4}`.
        atol: An absolute error that passes at any distance in ULP. It may also be a dict by dtype.
        promote: A function from the inputs' promoted dtype to the dtype to compute in.
        header: C++ that the expression needs, such as a `__device__` function.
        derivative: The backward pass, which `lk.grad` needs and describes.

    Roles:
        - `value`, the default: a number that is promoted with the other values.
        - `truth`: a number of any dtype. The expression sees a `bool`.
        - `comparand`: a value, but integers are converted to a type that holds them all.
        - `exponent`: a value, but a negative integer scalar is refused.
        - `choice`: a value that is only passed on. A scalar must fit the dtype, and an array keeps its bits.
        - `fill`: one number. It is converted to the other inputs' dtype, and must fit it.
        - `mask`: bools or integers. The expression sees a `bool`.
        - `index`: integers, which keep their own type.
        - `like`: an array that is not read. The result takes its shape, dtype and memory order.
    """
    _require_reference(name, reference)
    _require_derivative(name, derivative)
    operands = parse_inputs(inputs)
    parameters = [_Parameter(each.name, _Parameter.POSITIONAL_OR_KEYWORD) for each in operands]
    meanings, rule = Parameters(fill=-1e4), None
    if isinstance(out_dtype, str) and out_dtype == "given":
        default = None if any(each.role == "like" for each in operands) else _Parameter.empty
        parameters.append(_Parameter("dtype", _Parameter.POSITIONAL_OR_KEYWORD, default=default))
        meanings = replace(meanings, dtype="dtype")
    elif out_dtype is not None:
        rule = (
            out_dtype
            if callable(out_dtype) and not isinstance(out_dtype, type)
            else table.as_dtype(out_dtype)
        )
    if len(operands) == 2 and all(each.role in ARITHMETIC for each in operands):
        parameters.append(_Parameter("axis", _Parameter.KEYWORD_ONLY, default=None))
        meanings = replace(meanings, start="axis")
    signature, outputs = Signature(name, parameters, operands), with_tolerances([Output()], ulp, atol)
    formula = Formula(
        name,
        expression,
        operands,
        dtypes_in(dtypes),
        reference,
        outputs[0],
        promote,
        rule,
        header,
        derivative,
    )
    if bounded := next((each.name for each in operands if each.domain), None):
        raise ValueError(f"{name}: only lk.declare and lk.fuse take a domain. Write '{bounded}:index'.")
    op = _traced_op(FormulaDefinition(name, signature, outputs, formula.dtypes, reference, meanings, formula))
    op.__doc__ = help_text(op.definition, f"The C++ expression `{expression}`, for each element.")
    return op


def fuse(
    function: Callable[..., Any],
    *,
    wide: bool = False,
    name: str | None = None,
    inputs: str | Sequence[str] | None = None,
    reference: Callable[..., Any] | None = None,
    ulp: Budget = 0,
    atol: Allowance = 0,
    kernel: Callable[..., Launch | None] | None = None,
    derivative: Derivative | None = None,
) -> Op:
    """Make one op, with a kernel, from a function written in labkit's ops. Also a decorator.

    A chain of elementwise steps runs as one kernel, and so do most chains with reductions. See
    docs/reference/fusion.md for what the function may do.

    Args:
        function: Takes arrays and numbers, and returns a value or a tuple of values. labkit runs it on
            `lk.Traced` values. Keyword-only arguments are passed as they are.
        wide: Keep float16 and bfloat16 intermediates in float32, and round only the result. By default each
            step rounds to its own dtype, as it would alone.
        name: The op's name in verdicts and rows. The default is the function's.
        inputs: Which arguments are operands, with their roles (see `lk.elementwise`) or dimensions, as in
            `"x hide:mask scale:fill"`. The default is all but the keyword-only arguments, each in the role
            that its steps need.
        reference: A NumPy function for `lk.check` to compare with. The default is `op.unfused`. For a chain
            that reduces or has views, it is the steps' own references, with the derived bound.
        ulp: The error allowed against `reference`, in ULP.
        atol: An absolute error that passes at any distance in ULP.
        kernel: A function that supplies a hand-written kernel for some layouts. It gets the `lk.Layout` of
            `out` and of each input (`None` for a scalar), and then the other arguments. It returns an
            `lk.Launch`, or `None` to use the generated kernel. `labkit/ops/one_hot.py` has an example.
        derivative: A backward pass to use in place of the steps' own. See `lk.grad`.

    Keyword-only arguments in a check:
        `lk.check` and `lk.sweep` take their values from `params`, and otherwise use the default. An argument
        called `depth` that has neither is 10. `lk.check` also tries other values of a bool, integer or float
        argument, and of one that is passed to a built-in under the same name, such as `axis`. It tries an
        argument called `dtype` at each dtype.
    """
    name = name or getattr(function, "__name__", "<lambda>").replace("<lambda>", "fused")
    _require_derivative(name, derivative)
    parameters = list(inspect.signature(function).parameters.values())
    operands = parse_inputs(inputs or [p.name for p in parameters if p.kind != p.KEYWORD_ONLY])
    signature = Signature(name, parameters, operands)
    outputs, meanings = with_tolerances([Output()], ulp, atol), _parameters(signature)
    if meanings.axis:  # the engine has other paths for the first axis and the last
        meanings = replace(meanings, axes=(-1, 0))
    for each in operands:
        if each.domain and each.domain not in (known := names_of(x.dims for x in operands)):
            raise unknown_name(f"dimension of {name}, as the domain of {each.name}:", each.domain, known)
    definition = ChainDefinition(
        name, signature, outputs, table.ALL_BUT_FP8, reference, meanings, function, wide, derivative
    )
    op = _traced_op(definition, kernel)
    op.__doc__ = help_text(definition, function.__doc__ and inspect.cleandoc(function.__doc__))
    return op


def declare(
    name: str,
    *,
    inputs: str | Sequence[str],
    reference: Callable[..., Any],
    outputs: str | Sequence[str] | None = None,
    mutates: str | Sequence[str] = (),
    out_dtype: DTypeLike | None = None,
    dtypes: DTypesLike = "floats",
    ulp: Budget = "auto",
    atol: Allowance = 0,
    values: Mapping[str, str | Callable[..., Any]] | None = None,
    sizes: SizesLike | None = None,
    canonical: Callable[..., Any] | None = None,
    flops: Work | None = None,
    bytes: Work | None = None,
) -> Op:
    """Make any op from a description of its operands and a NumPy reference.

    The op has no kernel, so you cannot call it. Pass it with your own impl to `lk.check`, `lk.sweep` or
    `lk.tune`. See docs/reference/declarations.md for how to write dimensions and constrained inputs.

    Args:
        name: The op's name in verdicts and rows.
        inputs: Each input with its dimensions, as in `"x[..., d] ids[n]:index(d) w[d]:float32"`. After a
            colon comes a role (see `lk.elementwise`), a dtype of its own, or both. If you give no dimensions,
            each input is a matrix.
        reference: A NumPy function. It gets floats in a wider dtype, and integers as they are. It returns the
            outputs and then the new values of the mutated inputs, as a tuple if there are several. labkit
            rounds each once. Its further arguments are the op's parameters.
        outputs: Written like the inputs. An output without dimensions has the shape that the reference gives.
            The default is one output, and `""` declares an op that only mutates. An impl returns the outputs
            or gets them as `out`, as a tuple if there are several.
        mutates: The names of the inputs that the op writes to. An impl must leave every other input
            unchanged.
        out_dtype: The dtype of the outputs that name none. The default is the promoted dtype of the inputs
            that name none. fp8 inputs count only if all those inputs have the same format.
        dtypes: The dtypes that the op takes: a list, or `"all"`, `"real"`, `"floats"`, `"integers"` or
            `"complex"`. These groups do not include fp8, which you must name.
        ulp: The error allowed, in ULP. `"auto"` derives a bound for each element from the reference (see
            docs/method/tolerance.md). It may be a dict by output, by dtype or by both, as in
            `{"y": {"float16": 1}, "mean": "auto"}`. Whatever a dict omits gets 0.
        atol: An absolute error that passes at any distance in ULP. It may be a dict, like `ulp`, and applies
            to integer outputs too.
        values: Constraints on inputs, as in `{"variance": "positive"}`. Each is `"positive"`,
            `"nonnegative"`, `"finite"`, or a function of `(rng, shape)` that draws the input. The verdict
            says which values were therefore not tried.
        sizes: The only sizes for which the op is defined, as in `{"d": [64, 128]}`. A key may also be an
            integer parameter. A check uses every listed size, with every kind of hard row. A case of another
            size is an error.
        canonical: For results that may come in any order. It takes what the reference returns, and returns it
            in one fixed order.
        flops: A function that counts the op's flops, in place of the derived count. Its arguments name
            dimensions, parameters and `itemsize`. If the op has `...`, count one entry of it.
        bytes: The same for the bytes that the op must move.
    """
    _require_reference(name, reference)
    operands = constrained(parse_inputs(inputs), {} if values is None else values)
    parameters = [_Parameter(each.name, _Parameter.POSITIONAL_OR_KEYWORD) for each in operands]
    if inspect.isfunction(reference):
        parameters += list(inspect.signature(reference).parameters.values())[len(operands) :]
    signature = Signature(name, parameters, operands)
    results = with_tolerances(_results(signature, outputs, mutates, out_dtype), ulp, atol)
    _require_canonical(name, canonical, len(results))
    listed, dims = read_sizes(sizes), [each.dims for each in operands]
    known = [*names_of(dims), *signature.params]
    domains = tuple(Dim(each.domain) for each in operands if each.domain)
    for size in (*names_of([domains, *(each.dims for each in results)]), *listed):
        if size not in known or (size == LEADING and size in listed):
            raise unknown_name(f"dimension or parameter of {name}", size, known)
    for work in (flops, bytes):
        _require_work(name, work, [*known, "itemsize"])
    for position, each in enumerate(operands):
        earlier = [*known, *signature.input_names[:position]]
        if unknown := [argument for argument in named_by(each) if argument not in earlier]:
            what = f"dimension, parameter or earlier input, in the values of {each.name}:"
            raise unknown_name(what, unknown[0], earlier)
    meanings = _parameters(signature, _sizing_parameters(signature, listed))
    if hidden := open_names(dims, [*meanings.sizes, *listed]):
        raise ValueError(
            f"{name}: the inputs' shapes do not tell {' from '.join(hidden)}. Give the reference a parameter "
            f"called {hidden[-1]}, or list its sizes, as in sizes={{{hidden[-1]!r}: [64, 128]}}."
        )
    taken = dtypes_in(dtypes)
    op = Op(
        ReferenceDefinition(
            name, signature, results, taken, reference, meanings, flops, bytes, listed, canonical
        )
    )
    op.__doc__ = help_text(
        op.definition, f"{name} has a reference and no kernel: give `check` or `sweep` an impl."
    )
    return op


def redefined(op: Op, **facts: Any) -> Op:
    """A built-in says more of itself than a user's declaration can."""
    return Op(replace(op.definition, **facts), op._kernel)


def constrained(operands: Sequence[Operand], values: Any) -> tuple[Operand, ...]:
    require_mapping(values)
    roles = {each.name: each.role for each in operands if each.role != "fill"}
    for name, constraint in values.items():
        if name not in roles:
            raise unknown_name("input array", name, roles)
        if not callable(constraint) and constraint not in CONSTRAINTS:
            raise unknown_name("constraint", constraint, [*CONSTRAINTS, "a function of (rng, shape)"])
        is_count = roles[name] == "index" and constraint == "positive"
        if not callable(constraint) and roles[name] not in PROMOTED and not is_count:
            raise ValueError(f"{name} has the role {roles[name]}, so only a function can constrain it.")
    for each in operands:
        if each.is_unique and (each.dims is None or Dim(LEADING) in each.dims):
            raise ValueError(f"{each.name} is unique, so each of its dimensions needs a name or a number.")
        if (each.is_unique or each.is_offsets) and each.name in values:
            raise ValueError(f"{each.name} has a function for its values, so declare it as a plain index.")
    return tuple(each._replace(values=values.get(each.name)) for each in operands)


def _results(signature: Signature, outputs: Any, mutates: Any, out_dtype: DTypeLike | None) -> list[Output]:
    """The outputs, then the mutated inputs."""
    dtype = None if out_dtype is None else table.as_dtype(out_dtype)
    mutated = mutates.replace(",", " ").split() if isinstance(mutates, str) else list(mutates or ())
    if outputs is None:
        if mutated:
            raise ValueError("An op that mutates must name its outputs. If it has none, write outputs=''.")
        return [Output(dtype)]
    results = []
    for each in parse_operands(outputs):
        if each.role != "value":
            raise ValueError(f"An output has a dtype after its colon, not a role: got {each.role!r}.")
        results.append(Output(dtype if each.dtype is None else each.dtype, name=each.name, dims=each.dims))
    inputs = {each.name: each for each in signature.inputs if each.role != "fill"}
    for name in mutated:
        if name not in inputs:
            raise unknown_name("input array", name, inputs)
        results.append(Output(name=name, dims=inputs[name].dims, mutated=True))
    if not results or len({each.name for each in results}) < len(results):
        raise ValueError("An op needs an output or a mutated input, and a different name for each.")
    return results


def _require_canonical(name: str, canonical: Any, count: int) -> None:
    try:
        if inspect.isfunction(canonical) or not (canonical is None or callable(canonical)):
            inspect.signature(canonical).bind(*range(count))
    except TypeError as error:
        raise TypeError(f"{name}: canonical must be a function of the {count} results: {error}.") from None


def _require_work(name: str, work: Any, known: Sequence[str]) -> None:
    if work is None:
        return
    if not callable(work):
        raise TypeError(f"{name}: flops and bytes are functions of the dimensions, not {work!r}.")
    for each in inspect.signature(work).parameters.values():
        if each.name not in known and each.default is each.empty and each.kind != each.VAR_KEYWORD:
            raise unknown_name(f"dimension or parameter of {name}", each.name, known)


def _traced_op(definition: OpDefinition, kernel: Callable[..., Launch | None] | None = None) -> Op:
    for each in definition.signature.inputs:
        if each.dtype is not None:
            raise ValueError(f"{definition.name}: only lk.declare takes a dtype for an operand.")
        if each.is_unique or each.is_offsets:
            raise ValueError(f"{definition.name}: only lk.declare takes offsets and unique indices.")
        for dim in (dim for dim in each.dims or () if len(dim.names) > 1 or "//" in dim.text):
            raise ValueError(f"{definition.name}: only lk.declare takes a dimension such as {dim}.")
    return Op(definition, kernel)


def _sizing_parameters(signature: Signature, listed: Listed) -> list[str]:
    """One with a default, or a meaning of its own, may only happen to have the name of a plain dimension."""
    dims = [dim for each in signature.inputs for dim in each.dims or ()]
    alone = {dim.names[0] for dim in dims if len(dim.names) == 1}
    unrelated = alone & {*signature.defaults, "axis", "dim", "depth"}
    sizing = {*names_of([tuple(dims)])} - unrelated | listed.keys()
    return [name for name in signature.params if name in sizing]


def _parameters(signature: Signature, sizes: Sequence[str] = ()) -> Parameters:
    """The one place where a user's parameters are known by their names, and only if their defaults fit."""
    defaults, params = signature.defaults, [name for name in signature.params if name not in sizes]
    usual = {"depth": 10} if "depth" in params and "depth" not in defaults else {}
    axes = (name for name in ("axis", "dim") if type(defaults.get(name)) in (int, type(None)))
    axis = next((name for name in axes if name in params), "")
    if axis and axis not in defaults:
        usual[axis] = -1
    is_dtype = defaults.get("dtype") is None or table.names_a_dtype(defaults["dtype"])
    return Parameters(axis, dtype="dtype" if "dtype" in params and is_dtype else "", sizes=sizes, usual=usual)


def _require_derivative(name: str, derivative: Any) -> None:
    if derivative is not None and not callable(derivative):
        raise TypeError(
            f"{name}: derivative must be a function of labkit's ops, such as `lambda dy, x: 2 * x * dy`, "
            f"not {type(derivative).__name__}."
        )


def _require_reference(name: str, reference: Any) -> None:
    if not callable(reference):
        raise TypeError(
            f"{name}: reference must be a function of NumPy arrays, not {type(reference).__name__}."
        )

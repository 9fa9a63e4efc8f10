"""Op: a declaration that can be called. The first call of each kind plans; later ones only look up."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

import labkit
from labkit.api.definition import OpDefinition
from labkit.backends import backend_of, device_of, is_array, is_device_array
from labkit.backends.base import Array, Backend
from labkit.compiler.arguments import (
    adopt_all,
    device_types,
    each_of,
    layout_in,
    number_types,
    read_parameter,
    wider_float,
    with_copies,
)
from labkit.compiler.cutting import Cutter
from labkit.compiler.explain import Explanation
from labkit.compiler.program import Program
from labkit.compiler.stage import OwnKernel, own_stage
from labkit.engine.tuning import AUTOMATIC, Tuning
from labkit.errors import TraceError
from labkit.frameworks import adopt, is_tensor, keep_alive, tensor_types
from labkit.frameworks.torch import Torch, borrow, device_view, in_order, leads, locate, memory_check
from labkit.layout import Layout
from labkit.scalars import Number
from labkit.spec.call import Params
from labkit.spec.contract import Contract
from labkit.trace.builtins import builtin
from labkit.trace.exact import exact
from labkit.trace.nodes import BuiltinCall, Traced, as_traced, stand_ins
from labkit.trace.refusals import untraceable
from labkit.trace.watch import Watch

_MOST_PROGRAMS = 4096
_NO_PARAMS: dict[str, Any] = {}
_KEYED_AS_THEY_ARE = frozenset((int, bool, str, type(None), Tuning))


class _Pinned(NamedTuple):
    """Stands for a program that also depends on the values of the scalars at these positions."""

    positions: tuple[int, ...]

    def key(self, key: tuple[Any, ...], inputs: Sequence[Any]) -> tuple[Any, ...]:
        return key, self.positions, *[exact(inputs[i]) for i in self.positions]


class Op:
    """An operation: its arguments, its reference, the error allowed, and usually a kernel.

    Every built-in is an `Op`, and `lk.from_torch`, `lk.declare`, `lk.fuse`, `lk.elementwise` and `lk.grad`
    each return one. You can call an op that has a kernel. It runs where its arrays are. CuPy, PyTorch and JAX
    arrays on a GPU run there and give a CuPy array, and NumPy arrays run on the host. See
    docs/reference/ops.md for promotion, layouts and streams.

    Keywords of every call:
        - `out`: the array to write the result to, or a tuple for several results. It may be an input.
        - `tuning`: an `lk.Tuning`, which overrides the planner's choices.
        - `backend`: `"cuda"` or `"host"`. It only asserts where the arrays are, and never moves them.

    What the built-ins share:
        - Operands are arrays or numbers, which broadcast and are promoted as in NumPy 2. Integers wrap.
        - Unless its entry says otherwise, a built-in takes bool, the integers of 8 to 64 bits, float16,
          bfloat16, float32, float64, complex64 and complex128. Only `astype`, `where`, `masked_fill`,
          `full_like`, `one_hot`, `any` and `all` take or give fp8.
        - In a binary op, `axis` says where the shorter operand's dimensions start in the other's. For
          example, `axis=0` pairs shape (16, 2048) with (16, 2048, 7, 7). `None` or -1 aligns them as NumPy
          does.
        - Subnormals are kept, and special values follow IEEE 754 and C99. Each op lists its budget under
          "Accuracy". In a fused op with `wide=True`, a 16-bit step has the budget of float32.
        - Reductions follow NumPy 2 for `axis`, and `out` must have the result's shape. They use no atomics,
          so the same call on the same kind of device always gives the same bits. Another shape, layout or
          tuning may add in another order.
        - The row ops (`softmax`, `log_softmax`, `rms_norm`, `layer_norm` and `cross_entropy`) take floats.
          They compute in float32, or float64 for float64, and round once to the dtype of the first argument.
          On 16-bit inputs they use the GPU's approximate exponential, which is good to about 17 bits or
          better. Each is a few lines of `lk.fuse` in `labkit/ops/rows.py`.
        - `from labkit import *` omits `sum`, `max`, `min`, `any`, `all` and `round`, which would hide
          Python's.

    Attributes:
        name: Its name in verdicts and rows.
        dtypes: The dtypes that it is declared for. A fused op lists all but fp8, and its steps may refuse
            some.
        reference: Its reference function, if it was given one.
        ulp: The error allowed in its first output, as it was declared.
        atol: The absolute error allowed in its first output.
        budget: A function from a dtype to the ULP allowed in that dtype, or `"auto"`.
        unfused: The same op with one launch and one array for each step. `lk.check` compares an elementwise
            chain with it, and it makes a baseline in a sweep. Its `explain` shows each launch.
    """

    dtypes = property(lambda self: self.definition.dtypes)
    reference = property(lambda self: self.definition.reference)
    ulp = property(lambda self: self.definition.outputs[0].ulp)
    atol = property(lambda self: self.definition.outputs[0].atol)

    def __init__(self, definition: OpDefinition, kernel: OwnKernel | None = None, fused: bool = True) -> None:
        self.definition, self._kernel, self._fused = definition, kernel, fused
        self.name, self.budget = definition.name, definition.outputs[0].budget
        self._signature = definition.signature
        self._plain_count = self._signature.plain_count
        self._programs: dict[tuple[Any, ...], Any] = {}
        self._contracts: dict[object, Contract] = {}
        self.__name__, self.__signature__ = self.name, self._signature.public()

    def __call__(self, *args: Array | Number, out: Array = None, **keywords: object) -> Array:
        if keywords or len(args) != self._plain_count:
            args, settings, key = self._bind(args, keywords)
        else:
            settings, key = _NO_PARAMS, ()
        # The key gathers all that a plan depends on, and `values` each operand's address or number.
        values: list[Any] = []
        operand: Any
        has_tensors = False
        if out is None:
            operands = args
        elif type(out) is tuple:
            operands, key = (*args, *out), (*key, tuple)
        else:
            operands = (*args, out)
        for operand in operands:
            kind = type(operand)
            if kind in device_types:
                memory = operand.data
                value = memory.ptr
                key += operand.dtype, operand.shape, operand.strides, value & 15, memory.device_id
            elif kind in number_types:
                value = operand
                key += (kind,)
            elif kind in tensor_types:
                value, description = locate(operand)
                has_tensors = True
                key += description, value & 15
            elif kind is np.ndarray:
                value, on_host = operand.ctypes.data, "writable" if operand.flags.writeable else "read-only"
                key += operand.dtype, operand.shape, operand.strides, value & 15, on_host
            else:
                return self._call_with_others(args, out, settings)
            values.append(value)
        program = self._programs.get(key)
        if program is None or type(program) is _Pinned or (program.holds and not program.holds()):
            program = self._find(key, args, out, settings)
        device = program.device
        if out is None and program.gives_tensors:
            self._call_again(args, out := program.new_results(), settings)
            return out
        if type(out) is tuple:
            return self._call_with_outs(program, args, values, out, settings)
        if has_tensors and type(out) in tensor_types:  # it was the last to be described
            Torch.mark_written(out)
            out = borrow(out) if device is None else device_view(out, value, description)
        if device is not None and (has_tensors or leads(device)):
            return in_order(device, self._run, program, args, values, out, settings)
        if out is None or not program.launch or program.getters or program.clashes(values, values[-1]):
            return self._run(program, args, values, out, settings)
        values.insert(0, values.pop())  # `_run`'s shortest way, less a frame
        program.launch(values)
        return out

    def _call_with_outs(
        self, program: Program, args: Sequence[Any], values: list[Any], out: Any, settings: Mapping[str, Any]
    ) -> Array:
        if clashes := program.clashes_of_several(values, values[len(args) :]):
            return self._call_again(with_copies(args, clashes, program.graph_memory()), out, settings)
        for each in filter(is_tensor, out):
            Torch.mark_written(each)
        inputs, outs = list(map(adopt, args)), tuple(map(adopt, out))

        def run() -> Array:  # under a capture, partial results must be allocated on the captured stream
            return program.run(inputs, values[: len(args)], program.buffers(outs))

        return run() if program.device is None else in_order(program.device, run)

    def _run(
        self,
        program: Program,
        args: Sequence[Any],
        values: list[Any],
        out: Array,
        settings: Mapping[str, Any],
    ) -> Array:
        if out is not None:
            address = values.pop()
            if clashes := program.clashes(values, address):
                return self._call_again(with_copies(args, clashes, program.graph_memory()), out, settings)
        if not program.launch:
            return program.run(args, values, program.buffers(out))
        if program.getters:
            values = [get(values) for get in program.getters]
        if out is None:
            out = program.allocate()
            address = program.address(out)
        values.insert(0, address)
        program.launch(values)
        return out

    def prepare(self, *args: Array | Number, out: Array = None, **keywords: object) -> Callable[[], Array]:
        """Bind a call's arguments once, and return a function that only launches the kernel.

        Each call of that function launches on the stream that is current then, writes the same output and
        returns it. Scalars keep the values that they had, but a fused op still follows outside variables. The
        function raises `ValueError` if a tensor's storage has since been freed, resized or replaced.

        Ops and prepared calls can be used from several threads and streams, and captured in a CUDA graph.
        Call once before you capture, to load the kernel, and keep the inputs and results alive yourself.
        Scratch memory, such as a sum's partial totals, lives as long as the graph, whichever library captured
        it. After the graph is destroyed, the next capture that needs scratch memory returns it to CuPy's
        pool.

        Args:
            *args: The call's arguments.
            out: The array to write to. By default, `prepare` allocates one.
            **keywords: The call's other keywords.
        """
        program, inputs, values, own_out = self._ready(args, out, keywords)
        if out is None and program.gives_tensors:
            results = program.new_results()
            return partial(_then, self.prepare(*args, out=results, **keywords), results)
        if out is not None and program.clashes_of_several(
            values, list(map(program.address, each_of(own_out)))
        ):
            return lambda: self(*args, out=out, **keywords)
        launch, device = program.prepare(inputs, values, program.buffers(own_out)), program.device
        given = self._bind(args, dict(keywords))[0]
        written_tensors = list(filter(is_tensor, each_of(out)))
        tensors = [*filter(is_tensor, given), *written_tensors]
        require_memory = memory_check(tensors)
        has_others = any(
            x is not y and is_device_array(y) and not is_tensor(x) for x, y in zip(given, inputs, strict=True)
        )

        holds = program.holds

        def call() -> Array:
            if holds and not holds():
                return self(*args, out=out, **keywords)
            if tensors:
                require_memory()
            for tensor in written_tensors:
                Torch.mark_written(tensor)
            if device is not None and (tensors or leads(device)):
                result = in_order(device, launch)
            else:
                result = launch()
            if has_others:  # this call itself, which holds the inputs, may be dropped at once
                keep_alive(given, inputs)
            return result

        return call

    def explain(self, *args: Array | Number, out: Array = None, **keywords: object) -> Explanation:
        """Return the plan for a call as an `lk.Explanation`, without compiling or launching anything.

        Args:
            *args: The call's arguments.
            out: The call's output, if it has one.
            **keywords: The call's other keywords, such as `tuning`.
        """
        return Explanation(self.name, self._ready(args, out, keywords)[0])

    def contract(self, params: Params) -> Contract:
        """For calls that name `params`."""
        key = exact(dict(params))
        if (contract := self._contracts.get(key)) is None:
            contract = self._contracts[key] = self.definition.resolve(params)
        return contract

    def forget_contracts(self) -> None:
        """Before a check or a sweep, as what its functions read may have changed since the last."""
        self._contracts = {}

    @cached_property
    def unfused(self) -> "Op":
        """The same op with a launch, and an array, for each step."""
        return Op(self.definition, fused=False)

    def steps(self, *args: Array | Number, **keywords: object) -> list[tuple[str, Array]]:
        """Run a call, and return the name and the result of each launch, in order.

        `op.unfused.steps(x)` shows every intermediate value of a fused op.

        Args:
            *args: The call's arguments.
            **keywords: The call's keywords.
        """
        program, inputs, values, _ = self._ready(args, None, keywords)
        buffers = program.buffers()
        if program.device is None:
            program.run(inputs, values, buffers)
        else:
            in_order(program.device, program.run, inputs, values, buffers)
            keep_alive(self._bind(args, keywords)[0], inputs)
        return list(zip(program.names, buffers, strict=True))

    def _bind(
        self, args: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], tuple[Any, ...]]:
        """The inputs, all other settings, and those settings as the start of a key."""
        backend, tuning = keywords.pop("backend", None), keywords.pop("tuning", None)
        inputs, settings = self._signature.bind(args, keywords)
        if backend is not None:
            settings["backend"] = backend
        if tuning is not None:
            settings["tuning"] = tuning
        key: tuple[Any, ...] = ()
        for name, value in settings.items():
            kind = type(value)
            if kind not in _KEYED_AS_THEY_ARE:
                if hasattr(value, "__dlpack__"):
                    value = settings[name] = read_parameter(name, value)
                kind, value = type(value), exact(value)
            key += kind, value
        return inputs, settings, key

    def _ready(
        self, args: Sequence[Any], out: Array, keywords: Mapping[str, Any]
    ) -> tuple[Program, Any, Any, Array]:
        """A call's program, inputs, values and output."""
        inputs, settings, _ = self._bind(args, dict(keywords))
        adopted, out = adopt_all(self._signature, inputs, out)
        program = self._build(adopted, out, settings)
        return program, adopted, [program.backend.address(x) if is_array(x) else x for x in adopted], out

    def _call_again(self, inputs: Sequence[Any], out: Array, settings: Mapping[str, Any]) -> Array:
        args, keywords = self._signature.arrange(inputs, settings)
        return self(*args, out=out, **keywords)

    def _call_with_others(self, inputs: Sequence[Any], out: Array, settings: Mapping[str, Any]) -> Array:
        """A call with traced values, another library's arrays, or something that is no operand at all."""
        if not any(isinstance(x, Traced) for x in (*inputs, *each_of(out))):
            # Tensors stay as they are: now that their types are known, the call follows their stream.
            given, count = [*inputs, *each_of(out)], len(inputs)
            own_inputs, own_out = adopt_all(self._signature, inputs, out)
            pairs = zip(given, [*own_inputs, *each_of(own_out)], strict=True)
            adopted = [x if is_tensor(x) else y for x, y in pairs]
            outs = tuple(adopted[count:]) if isinstance(out, tuple) else adopted[count]
            result = self._call_again(adopted[:count], outs, settings)
            keep_alive(given, adopted)
            return result
        if out is not None or settings.keys() & {"backend", "tuning"}:
            raise untraceable("Steps take no out, backend or tuning. Give those to the fused op.")
        traced = [as_traced(x) for x in inputs]
        roots = self.definition.trace(traced, settings)
        if self.is_builtin and not any(roots[0] is x for x in traced):
            roots[0].step = BuiltinCall(self.name, traced, settings)
        return roots[0] if len(roots) == 1 else roots

    def _find(
        self, key: tuple[Any, ...], inputs: Sequence[Any], out: Array, settings: dict[str, Any]
    ) -> Program:
        pinned = self._programs.get(key)  # or a Program: a stale one, or one that another thread has built
        if isinstance(pinned, _Pinned):
            found = self._programs.get(pinned.key(key, inputs))
            if found and (not found.holds or found.holds()):
                return found
        program = self._build(*adopt_all(self._signature, inputs, out), settings)
        if len(self._programs) >= _MOST_PROGRAMS:
            self._programs.clear()
        if program.pinned:
            pinned = self._programs[key] = _Pinned(program.pinned)
            key = pinned.key(key, inputs)
        self._programs[key] = program
        return program

    def _build(self, inputs: Sequence[Any], out: Array, settings: Mapping[str, Any]) -> Program:
        params = dict(settings)
        arrays = [*inputs, *each_of(out)]
        backend, device = backend_of(arrays, params.pop("backend", None)), device_of(arrays)
        tuning = params.pop("tuning", AUTOMATIC)
        if not isinstance(tuning, Tuning):
            raise TypeError(f"tuning must be a labkit.Tuning, not {type(tuning).__name__}.")
        if self.definition.accumulates_in_out and out is not None and params.get("dtype") is None:
            params["dtype"] = wider_float(inputs[0], *each_of(out))

        def outs(roots: Sequence[Traced]) -> list[Layout] | None:
            if out is not None and len(each_of(out)) != len(roots):
                given = f"{len(out)} arrays" if isinstance(out, tuple) else "one array"
                raise TypeError(
                    f"`out` is {given}, but {self.name} has {len(roots)} results. Pass one for each."
                )
            return None if out is None else [layout_in(each, backend) for each in each_of(out)]

        operands = [layout_in(x, backend) if is_array(x) else x for x in inputs]
        return self._plan(operands, params, backend, device, outs, tuning)

    def _plan(
        self,
        operands: Sequence[Layout | Number],
        params: Mapping[str, Any],
        backend: Backend,
        device: int | None,
        outs: Callable[[Sequence[Traced]], list[Layout] | None],
        tuning: Tuning = AUTOMATIC,
    ) -> Program:
        """`outs` gives the results' layouts from their graphs, or None to leave those to the planner."""
        holds = Watch(self, params).compiled()
        traced = stand_ins(operands)
        roots = self.definition.trace(traced, params)
        cutter = Cutter(self._signature.input_names, backend.capacity(device), tuning)
        stages, buffers, outputs = cutter.stages, cutter.buffers, cutter.cut(roots, outs(roots), self._fused)
        if self._kernel and tuning == AUTOMATIC:
            if len(roots) > 1:
                raise TypeError(f"{self.name} has {len(roots)} results, but a `kernel` writes only one.")
            kernel = partial(self._kernel, **{**self._signature.param_defaults, **params})
            if own := own_stage(kernel, roots[0], traced, stages, buffers[outputs[0]].layout):
                stages, buffers, outputs = [own], [buffers[outputs[0]]], [0]
        return Program(stages, buffers, outputs, (traced, roots), backend, device, holds)

    def _traced_with(self) -> tuple[Any, ...]:
        """For a Watch: what holds the user's functions that a trace may run."""
        is_traced = hasattr(self.definition, "_traced_with") and not self.is_builtin
        return (self.definition, self._kernel) if is_traced else ()

    @property
    def is_builtin(self) -> bool:
        return getattr(labkit, self.name, None) is self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_builtin:
            return builtin, (self.name,)
        return _unpickled, (self.definition, self._kernel, self._fused, dict(Watch(self, {}).found))

    def __repr__(self) -> str:
        return f"<Op {self.name}{self.__signature__}>"

    def __str__(self) -> str:
        return self.definition.declaration() or repr(self)


def _then(call: Callable[[], Any], result: Array) -> Array:
    call()
    return result


def _unpickled(
    definition: OpDefinition, kernel: OwnKernel | None, fused: bool, found: Mapping[str, Any]
) -> Op:
    """A pickle only names a module, so another process imports it without the changes made to it since."""
    op = Op(definition, kernel, fused)
    for name, value in Watch(op, {}).found.items():
        before = found.get(name, value)
        if before - value and value - before:  # else one of them only reaches further
            raise TraceError(
                f"{op.name} reads a variable that has another value here than where the op was pickled "
                f"({name}). Set it in its module's source, or pass it as an argument."
            )
    return op

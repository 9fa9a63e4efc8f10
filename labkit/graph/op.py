"""Op: a declaration that can be called. The first call of each kind plans; later ones only look up."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

import labkit
from labkit import dtypes
from labkit.backends import backend_of, device_of, is_array, is_device_array
from labkit.backends.base import Array
from labkit.engine.tuning import AUTOMATIC, Tuning
from labkit.frameworks import adopt, is_tensor, keep_alive, mark_written, tensor_types
from labkit.frameworks.torch import Torch, borrow, describe, device_view, in_order, leads
from labkit.graph.builtins import builtin
from labkit.graph.contract import Contract
from labkit.graph.cutting import Cutter
from labkit.graph.explain import Explanation
from labkit.graph.nodes import Scalar, Traced, as_number, as_traced, stand_ins, untraceable
from labkit.graph.program import Program
from labkit.graph.stage import OwnKernel, own_stage
from labkit.layout import Layout, layout_of
from labkit.scalars import Number

_MOST_PROGRAMS = 4096
_NUMBERS = frozenset((*dtypes.WEAK_TYPES, *(dtype.type for dtype in dtypes.ALL), np.longlong, np.ulonglong))
_device_types: set[type] = set()  # learnt at first sight, so that CuPy is never imported for a host call
_NO_PARAMS: dict[str, Any] = {}
_KEYED_AS_THEY_ARE = frozenset((int, bool, str, type(None)))
# 0.0 == -0.0 and (1,) == (True,), but they do not trace alike.
_KEYED_BY_TEXT = (float, complex, tuple, list, dict, set, np.floating, np.complexfloating)


class _Pinned(NamedTuple):
    """Stands for a program that also depends on the values of the scalars at these positions."""

    positions: tuple[int, ...]


class Op:
    """What `elementwise`, `fuse` and `declare` return, and what every built-in is."""

    dtypes = property(lambda self: self.contract.dtypes)
    reference = property(lambda self: self.contract.reference)
    ulp = property(lambda self: self.contract.outputs[0].ulp)
    atol = property(lambda self: self.contract.outputs[0].atol)

    def __init__(self, contract: Contract, kernel: OwnKernel | None = None, fused: bool = True) -> None:
        self.contract, self._kernel, self._fused = contract, kernel, fused
        self.name, self.budget = contract.name, contract.outputs[0].budget
        self._signature = contract.signature
        self._plain_count = self._signature.plain_count
        self._programs: dict[tuple[Any, ...], Any] = {}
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
        for operand in args if out is None else (*args, *out) if type(out) is tuple else (*args, out):
            kind = type(operand)
            if kind in _device_types:
                memory = operand.data
                value = memory.ptr
                key += operand.dtype, operand.shape, operand.strides, value & 15, memory.device_id
            elif kind in _NUMBERS:
                value = operand
                key += (kind,)
            elif kind in tensor_types:
                value, description, has_tensors = operand.data_ptr(), describe(operand), True
                key += description, value & 15
            elif kind is np.ndarray:
                value, on_host = operand.ctypes.data, "writable" if operand.flags.writeable else "read-only"
                key += operand.dtype, operand.shape, operand.strides, value & 15, on_host
            else:
                return self._call_with_others(args, out, settings)
            values.append(value)
        program = self._programs.get(key)
        if program is None or type(program) is _Pinned:
            program = self._find(key, args, out, settings)
        device = program.device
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
            return self._call_again(_with_copies(args, clashes), out, settings)
        for each in filter(is_tensor, out):
            Torch.mark_written(each)
        inputs, buffers = list(map(adopt, args)), program.buffers(tuple(map(adopt, out)))
        run = partial(program.run, inputs, values[: len(args)], buffers)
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
                return self._call_again(_with_copies(args, clashes), out, settings)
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
        """Bind the arguments once. Each call of the result launches again, on the current stream."""
        program, inputs, values, own_out = self._ready(args, out, keywords)
        if out is not None and program.clashes_of_several(values, list(map(program.address, _each(own_out)))):
            return lambda: self(*args, out=out, **keywords)
        launch, device = program.prepare(inputs, values, program.buffers(own_out)), program.device
        given = self._bind(args, dict(keywords))[0]
        written_tensors = list(filter(is_tensor, _each(out)))
        has_tensors = written_tensors or any(map(is_tensor, given))
        has_others = any(
            x is not y and is_device_array(y) and not is_tensor(x) for x, y in zip(given, inputs, strict=True)
        )

        def call() -> Array:
            for tensor in written_tensors:
                Torch.mark_written(tensor)
            if device is not None and (has_tensors or leads(device)):
                result = in_order(device, launch)
            else:
                result = launch()
            if has_others:  # this call itself, which holds the inputs, may be dropped at once
                keep_alive(given, inputs)
            return result

        return call

    def explain(self, *args: Array | Number, out: Array = None, **keywords: object) -> Explanation:
        """The plan for this call, and the source that it compiles. Nothing is compiled or launched."""
        program, tuning = self._ready(args, out, keywords)[0], keywords.get("tuning")
        return Explanation(self.name, program, tuning if isinstance(tuning, Tuning) else AUTOMATIC)

    @cached_property
    def unfused(self) -> "Op":
        """The same op with a launch, and an array, for each step."""
        return Op(self.contract, fused=False)

    def steps(self, *args: Array | Number, **keywords: object) -> list[tuple[str, Array]]:
        """The name and the result of each launch, in order: on `unfused`, of each step."""
        program, inputs, values, _ = self._ready(args, None, keywords)
        buffers = program.buffers()
        if program.device is None:
            program.run(inputs, values, buffers)
        else:
            in_order(program.device, program.run, inputs, values, buffers)
            keep_alive(self._bind(args, keywords)[0], inputs)
        names = (stage.name for stage in program.stages for _ in stage.outs)
        return list(zip(names, buffers, strict=True))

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
                    value = settings[name] = _read_parameter(name, value)
                kind, value = type(value), repr(value) if isinstance(value, _KEYED_BY_TEXT) else value
            key += kind, value
        return inputs, settings, key

    def _ready(
        self, args: Sequence[Any], out: Array, keywords: Mapping[str, Any]
    ) -> tuple[Program, Any, Any, Array]:
        """A call's program, inputs, values and output."""
        inputs, settings, _ = self._bind(args, dict(keywords))
        adopted, out = self._adopt(inputs, out)
        program = self._build(adopted, out, settings)[0]
        return program, adopted, [program.backend.address(x) if is_array(x) else x for x in adopted], out

    def _call_again(self, inputs: Sequence[Any], out: Array, settings: Mapping[str, Any]) -> Array:
        args, keywords = self._signature.arrange(inputs, settings)
        return self(*args, out=out, **keywords)

    def _call_with_others(self, inputs: Sequence[Any], out: Array, settings: Mapping[str, Any]) -> Array:
        """A call with traced values, another library's arrays, or something that is no operand at all."""
        if not any(isinstance(x, Traced) for x in (*inputs, *_each(out))):
            # Tensors stay as they are: now that their types are known, the call follows their stream.
            given, count = [*inputs, *_each(out)], len(inputs)
            own_inputs, own_out = self._adopt(inputs, out)
            pairs = zip(given, [*own_inputs, *_each(own_out)], strict=True)
            adopted = [x if is_tensor(x) else y for x, y in pairs]
            outs = tuple(adopted[count:]) if isinstance(out, tuple) else adopted[count]
            result = self._call_again(adopted[:count], outs, settings)
            keep_alive(given, adopted)
            return result
        if out is not None or settings.keys() & {"backend", "tuning"}:
            raise untraceable("Steps take no out, backend or tuning. Give those to the fused op.")
        roots = self.contract.trace([as_traced(x) for x in inputs], settings)
        return roots[0] if len(roots) == 1 else roots

    def _adopt(self, inputs: Sequence[Any], out: Array) -> tuple[list[Any], Array]:
        named = zip(self._signature.input_names, inputs, strict=True)
        adopted = [_as_operand(f"{self.name}: {name}", value) for name, value in named]
        if isinstance(out, tuple):
            return adopted, tuple(map(self._adopt_out, out))
        return adopted, out if out is None else self._adopt_out(out)

    def _adopt_out(self, out: Array) -> Array:
        if not is_tensor(out):  # which is marked when it is written
            mark_written(out)
        if not is_array(adopt(out)):
            raise TypeError(f"{self.name}: out must be an array, not {type(out).__name__}.")
        if isinstance(out, np.ndarray) and not out.flags.writeable:
            raise ValueError("`out` is read-only. Pass a writable array.")
        return _as_operand(f"{self.name}: out", out)

    def _find(
        self, key: tuple[Any, ...], inputs: Sequence[Any], out: Array, settings: dict[str, Any]
    ) -> Program:
        pinned = self._programs.get(key)  # or a Program, if another thread has just built it
        if isinstance(pinned, _Pinned):
            found = self._programs.get((key, *(inputs[i] for i in pinned.positions)))
            if found:
                return found
        program, positions = self._build(*self._adopt(inputs, out), settings)
        if len(self._programs) >= _MOST_PROGRAMS:
            self._programs.clear()
        if positions:
            self._programs[key] = _Pinned(positions)
            key = (key, *(inputs[i] for i in positions))
        self._programs[key] = program
        return program

    def _build(
        self, inputs: Sequence[Any], out: Array, settings: Mapping[str, Any]
    ) -> tuple[Program, tuple[int, ...]]:
        """The program, and the positions of the scalars whose values it depends on."""
        params = dict(settings)
        arrays = [*inputs, *_each(out)]
        backend, device = backend_of(arrays, params.pop("backend", None)), device_of(arrays)
        tuning = params.pop("tuning", AUTOMATIC)
        if not isinstance(tuning, Tuning):
            raise TypeError(f"tuning must be a labkit.Tuning, not {type(tuning).__name__}.")
        traced = stand_ins([_layout(x, backend) if is_array(x) else x for x in inputs])
        roots = self.contract.trace(traced, params)
        outs = None if out is None else [_layout(each, backend) for each in _each(out)]
        if outs is not None and len(outs) != len(roots):
            given = f"{len(outs)} arrays" if isinstance(out, tuple) else "one array"
            raise TypeError(f"`out` is {given}, but {self.name} has {len(roots)} results. Pass one for each.")
        cutter = Cutter(self._signature.input_names, backend.capacity(device), tuning)
        stages, outputs = cutter.stages, cutter.cut(roots, outs, self._fused)
        if self._kernel and tuning == AUTOMATIC:
            if len(roots) > 1:
                raise TypeError(f"{self.name} has {len(roots)} results, but a `kernel` writes only one.")
            kernel = partial(self._kernel, **self._signature.param_defaults | params)
            if own := own_stage(kernel, roots[0], traced, stages):
                stages, outputs = [own], [0]
        pinned = tuple(i for i, x in enumerate(traced) if isinstance(x, Scalar) and x.pinned)
        return Program(stages, outputs, traced, backend, device), pinned

    @property
    def is_builtin(self) -> bool:
        return getattr(labkit, self.name, None) is self

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            (builtin, (self.name,)) if self.is_builtin else (Op, (self.contract, self._kernel, self._fused))
        )

    def __repr__(self) -> str:
        return f"<Op {self.name}{self.__signature__}>"


def _as_operand(label: str, given: Any) -> Any:
    """As one of the types that a call knows at sight."""
    value = as_number(adopt(given))
    if is_device_array(value):
        _device_types.add(type(value))
    elif isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise TypeError(f"{label} is a masked array, whose mask would be lost. Pass its `filled()`.")
        value = np.asarray(value)
    elif isinstance(value, np.generic):
        dtypes.as_dtype(value.dtype)
    if not is_array(value) and type(value) not in _NUMBERS:
        raise TypeError(f"{label} must be an array or a number, not {type(given).__name__}. Use asarray.")
    return value


def _layout(array: Array, backend: Any) -> Layout:
    return layout_of(dtypes.as_dtype(array.dtype), array.shape, array.strides, backend.address(array))


def _each(out: Any) -> tuple[Any, ...]:
    return out if isinstance(out, tuple) else (out,)


def _with_copies(inputs: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [builtin("astype")(x, x.dtype) if i in positions else x for i, x in enumerate(inputs)]


def _read_parameter(name: str, value: Any) -> Any:
    array = adopt(value)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}.")
    return array.dtype.type(array.item())  # strong, as the array is

"""A hand-written CUDA kernel."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NoReturn, Self

from labkit.backends import backend_of, device_of
from labkit.backends.cache import digest
from labkit.backends.cuda.inspection import Inspection, inspect_cubin
from labkit.backends.geometry import Extent, Geometry, parse_geometry
from labkit.backends.includes import Unit
from labkit.dtypes import DTypeLike
from labkit.errors import LaunchError
from labkit.frameworks import adopt, is_tensor, keep_alive, mark_written, tensor_types
from labkit.frameworks.torch import Torch, in_order, leads, locate
from labkit.raw import source as sources, templates
from labkit.raw.definitions import Definition, define
from labkit.raw.help import kernel_help
from labkit.raw.instance import Instance
from labkit.raw.lookup import find_kernel
from labkit.raw.signature import Address
from labkit.raw.whole_file import WholeFile

_MOST_KINDS = 4096
_HOST_TIMEOUT = 10.0


class Kernel:
    """A hand-written CUDA kernel, which you launch as `kernel[grid, block](*arguments)`.

    It runs where its arrays are: CuPy, PyTorch and JAX arrays on their GPU, and NumPy arrays on the host. The
    source and its headers are read when you make the `Kernel`, and compiled on first use, so make a new one
    after an edit. In a notebook, a kernel from a file or a `%%cuda` cell refuses to run once its source has
    changed.

    In IPython, `kernel?` shows its CUDA declaration and how to launch it. A kernel can be pickled. See
    docs/reference/kernels.md for headers and options, and docs/reference/host.md for what runs on the host.

    Args:
        source: CUDA text, or the path of a file.
        name: The `__global__` function to take, if there are several or a macro defines it.
        compiler: `"nvrtc"` for device code alone, or `"nvcc"` for a whole .cu file with host code. A kernel
            from nvcc runs only on a GPU.
        options: The compiler's options, as a list or one string.
        host_timeout: The CPU seconds after which one block on the host counts as an endless loop.

    Attributes:
        name: The kernel's name.
        fingerprint: A hash of the text, headers, compiler, options, name and template arguments. Paths do not
            affect it.

    Launching:
        `grid` and `block` are integers, or tuples of up to three. `kernel[grid, block, shared_bytes]` adds
        dynamic shared memory, and more than 48 KiB needs no opt-in.

        On a GPU the launch goes to CuPy's current stream, in order with PyTorch's, and does not synchronise.
        A CUDA graph can capture it, after one launch to load the kernel.

        A launch beyond CUDA's limits raises `lk.LaunchError` on both back ends. So does a grid with no
        blocks, unless one of the arrays is empty, in which case nothing runs.

    What each kind of parameter takes:
        - `T*` takes a C-contiguous array of that dtype, or `None` for a null pointer. The array must be
          writable unless the pointer is `const`. Byte pointers also take bool arrays, and unsigned ones such
          as `__nv_fp8_storage_t*` take fp8 too.
        - A pointer to vectors, such as `float4*`, `__half2*` or `__nv_fp8x4_e4m3*`, takes an array of the
          element's dtype. The address must be aligned for the vector.
        - `void*` and a pointer to a struct take an array of any dtype. The address must be aligned for the
          struct.
        - An integer, enum or bool takes a Python or NumPy integer or bool that fits. A float is refused.
        - `float`, `double`, `__half`, `__nv_bfloat16`, `__nv_fp8_e4m3` and `__nv_fp8_e5m2` take any real
          number, which is rounded once. A finite value that would overflow is refused.
        - A struct passed by value takes a NumPy structured scalar or `bytes` of the same size. `float2` and
          `double2` also take a complex number.
    """

    _definition: Definition | None = None

    def __init__(
        self,
        source: str | os.PathLike[str],
        name: str | None = None,
        *,
        compiler: Literal["nvrtc", "nvcc"] = "nvrtc",
        options: str | Iterable[str] = (),
        host_timeout: float = _HOST_TIMEOUT,
    ) -> None:
        self._take(sources.read(source, options, compiler), name, host_timeout)
        if not sources.is_text(source):
            self._definition = define(f"file {self.fingerprint}", dict(self._unit.files))

    def _take(self, unit: Unit, name: str | None, host_timeout: float) -> None:
        if not 0.001 <= host_timeout <= 1e6:
            raise ValueError(f"host_timeout is 0.001 to 1e6 seconds, not {host_timeout}.")
        if type(self) is Kernel:
            self.__class__ = GlobalFunction
        self._unit = unit
        with sources.syntax_errors_first(unit):
            self._declaration = find_kernel(unit, name)
        self._host_timeout = host_timeout
        self._template: dict[str, str] = {}
        self._specialized: dict[tuple[tuple[str, str], ...], Self] = {}
        self._instances: dict[tuple[Any, ...], Instance] = {}
        self._on_tensors: dict[tuple[Any, ...], tuple[Instance, int, list[int]]] = {}

    @property
    def name(self) -> str:
        return self._declaration.name

    @property
    def fingerprint(self) -> str:
        """A hash of the text, headers, compiler, options, name and template arguments, and not of paths."""
        texts = [sources.without_origin(text) for text in self._unit.texts]
        kernel = (self._declaration.label, sorted(self._template.items()))
        return digest(texts, isinstance(self._unit, WholeFile), self._unit.options, kernel)

    def specialize(self, /, **template_arguments: int | DTypeLike) -> Self:
        """Return a copy with some template parameters set, as in `kernel.specialize(ITEMS=4)`.

        You need not set a type parameter `T`. A launch deduces it from the first array passed for a `T*`, or
        else from a NumPy scalar passed for a `T`. complex64 and complex128 become `float2` and `double2`.
        Other parameters that you do not set take their defaults.

        Args:
            **template_arguments: Each is an integer, a bool, a dtype, or C++ as text, such as
                `Op="ops::Add"`.

        Other kinds of template parameter:
            | Parameter | Set it with |
            |---|---|
            | `float (*F)(float)`, `auto F` | `F="square"`, the name of a `__device__` function |
            | `template <class> class Op` | `Op="Twice"` |
            | `int... Ns`, `typename... Ts` | `Ns="1, 2"`. A pack is empty unless you set it |
            | `std::enable_if_t<..., int> = 0` | Nothing. The compiler takes the overload that is enabled |
        """
        template = self._template | templates.spell_arguments(self._declaration, template_arguments)
        # Kept, so that an impl which specialises at each call loads its kernel only once.
        if (key := tuple(sorted(template.items()))) not in self._specialized:
            specialized = copy.copy(self)
            specialized._template = template
            self._specialized[key] = specialized
        return self._specialized[key]

    def inspect(
        self, *arguments: object, arch: str | None = None, block: Extent = 256, shared_bytes: int = 0
    ) -> Inspection:
        """Compile the kernel, and return its resources and machine code as an `lk.Inspection`.

        It needs no GPU.

        Args:
            *arguments: Arguments as for a launch. They serve only to deduce template types.
            arch: The target, such as `"sm_80"`. The default is the GPU's, or `"sm_90"` without one.
            block: The block size for which to compute the occupancy.
            shared_bytes: The dynamic shared memory for which to compute the occupancy.
        """
        if self._definition:
            self._definition.require_current(self._declaration.name)
        template = self._resolve([adopt(a) for a in arguments])
        arch = arch or sources.target(self._unit)
        cubin = sources.compile_instance(self._unit, self._declaration, template, arch, report=True)
        return inspect_cubin(cubin, templates.instance_name(self._declaration, template), block, shared_bytes)

    def __getitem__(
        self, geometry: tuple[Extent, Extent] | tuple[Extent, Extent, int]
    ) -> Callable[..., None]:
        return partial(self._launch, parse_geometry(geometry))

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(
            f"A kernel needs a grid and a block: {self._declaration.short_name}[grid, block](...)."
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_specialized": {}, "_instances": {}, "_on_tensors": {}}

    def __repr__(self) -> str:
        template = ", ".join(self._template.get(p.name, p.name) for p in self._declaration.template)
        parameters = ", ".join(parameter.name for parameter in self._declaration.parameters or ())
        return f"<Kernel {self.name}{f'<{template}>' if template else ''}({parameters})>"

    def _resolve(self, arguments: Sequence[Any]) -> dict[str, str]:
        with sources.syntax_errors_first(self._unit):
            return templates.resolve(self._declaration, self._template, arguments)

    def _launch(self, geometry: Geometry, /, *given: Any) -> None:
        if self._definition:
            self._definition.require_current(self._declaration.name)
        if tensor_types.isdisjoint(map(type, given)):
            self._check_and_launch(geometry, given)
            return
        # Tensors like those of an earlier launch need no views and no checks, only their addresses.
        kinds: list[Any] = []
        values = list(given)
        for position, value in enumerate(given):
            if type(value) in tensor_types:
                address, description = locate(value)
                values[position] = Address(address)
                kinds += description, address & 255
            else:
                kinds.append(type(value))
        known = self._on_tensors.get(key := tuple(kinds))
        if known and not geometry.is_empty:
            instance, gpu, written = known
            for position in written:
                Torch.mark_written(given[position])
            in_order(gpu, instance, gpu, geometry, values)
            return
        instance, device = self._check_and_launch(geometry, given)
        if device is not None and not any(hasattr(x, "__dlpack__") for x in values):
            if len(self._on_tensors) >= _MOST_KINDS:
                self._on_tensors.clear()
            written = [i for i in instance.signature(device).written if given[i] is not None]
            self._on_tensors[key] = instance, device, written

    def _check_and_launch(self, geometry: Geometry, given: Sequence[Any]) -> tuple[Instance, int | None]:
        arguments, has_tensors = given, False
        instance = self._instances.get(_kinds(arguments))
        is_new = instance is None  # a first launch, or another library's arrays
        if instance is None:
            has_tensors = sum(map(is_tensor, given)) > 0
            arguments = list(map(adopt, given))
            if (kinds := _kinds(arguments)) not in self._instances:
                backend_of(arguments)  # refuses a mix of host and device arrays
                template = self._resolve(arguments)
                self._instances[kinds] = Instance(self._unit, self._declaration, template, self._host_timeout)
            instance = self._instances[kinds]
        if geometry.is_empty and not any(getattr(argument, "size", 1) == 0 for argument in arguments):
            raise LaunchError(
                f"Invalid launch: grid {geometry.grid} and block {geometry.block} hold no thread, "
                "yet no array is empty. Round the number of blocks up."
            )
        device = device_of(arguments)
        if is_new:
            for position in instance.signature(device).written:
                if position < len(given):
                    mark_written(given[position])
        if device is not None and (has_tensors or leads(device)):
            in_order(device, instance, device, geometry, arguments)
        else:
            instance(device, geometry, arguments)
        if is_new:
            keep_alive(given, arguments)
        return instance, device


class GlobalFunction(Kernel):
    # What each Kernel becomes. Were its help set on a plain Kernel, IPython would add the class's under it.

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        return kernel_help(self._declaration, self._template)


def of_unit(unit: Unit, name: str, host_timeout: float = _HOST_TIMEOUT) -> Kernel:
    """A kernel of a source that has been read. With nvcc, each reading takes a run of the preprocessor."""
    kernel = Kernel.__new__(Kernel)
    kernel._take(unit, name, host_timeout)
    return kernel


def tie_to_cell(kernel: Kernel) -> Definition:
    """From now on it, and each copy of it, runs only while this definition is current."""
    kernel._definition = define(f"cell {kernel.fingerprint}", dict(kernel._unit.files))
    return kernel._definition


def _kinds(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """All that decides the back end and the template arguments."""
    return tuple([(type(argument), getattr(argument, "dtype", None)) for argument in arguments])

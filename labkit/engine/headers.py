"""The headers that all kernels share, and the constants that memory.cuh reads."""

import struct
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from string import Template

from labkit.engine.function import Function
from labkit.layout import ceil_div

_HERE = Path(__file__).parent
_COMMON = (_HERE / "complex.cuh", _HERE / "approximate.cuh", _HERE / "loads.cuh")


@cache
def read(path: Path) -> str:
    """A header's text, marked so that the compiler's errors name its own lines."""
    return f'#line 1 "{path.name}"\n{path.read_text(encoding="utf-8")}'


@cache
def prelude(index_bits: int) -> str:
    """The element types, `Index` and memory.cuh, which any kernel may start from."""
    index = f"namespace lk {{ using Index = uint{index_bits}; }}"
    return "\n".join([read(_HERE / "numbers.cuh"), index, read(_HERE / "memory.cuh")])


def assemble(
    index_bits: int, constants: str, files: Sequence[Path], function: Function, fields: Mapping[str, str]
) -> str:
    """A kernel's whole text. The last of its `files` is a template, which `fields` fill in."""
    parts = [
        prelude(index_bits),
        constants,
        *map(read, (*_COMMON, *files[:-1])),
        *dict.fromkeys(step.header for step in function.steps if step.header),
        Template(read(files[-1])).substitute(fields),
    ]
    return sys.intern("\n".join(parts))  # thousands of programs may share it


def divisor_words(value: int, bits: int) -> list[int]:
    """A Divisor of memory.cuh."""
    shift = (value - 1).bit_length()
    return [value, ceil_div(1 << (bits - 1 + shift), value), shift]


def pack_words(words: Sequence[int], bits: int) -> bytes:
    mask = (1 << bits) - 1
    return struct.pack(f"<{len(words)}{'I' if bits == 32 else 'Q'}", *[word & mask for word in words])

"""A source for nvcc: a whole .cu file, with its host code and whatever it includes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from labkit import dtypes
from labkit.backends.cuda import nvcc
from labkit.backends.cuda.devices import gpu_arch
from labkit.backends.cuda.nvrtc import DEFAULT_ARCH, Cubin
from labkit.backends.includes import Unit, line_directive, read_source
from labkit.errors import CompileError
from labkit.raw import options as compiler_options
from labkit.raw.declarations import Declaration, declared_kernels

_SIGNATURE = Path(__file__).parent / "include" / "signature.cuh"
# A template may be instantiated with types that its source never mentions. Their headers follow the source,
# and are cut off unless one is needed, as the source may have a `half` or a `uint64_t` of its own.
_TYPE_HEADERS = {
    info.cuda_type: info.cuda_header or "stdint.h"
    for info in dtypes.INFO.values()
    if info.cuda_header or info.cuda_type.endswith("_t")
}
_END_OF_SOURCE = "#pragma labkit end_of_source\n"
_EXPANDED = re.compile(r"__attribute__\(\((global|grid_constant)\)\)")


@dataclass(frozen=True, kw_only=True)
class WholeFile(Unit):
    """`text` and `headers` are as the user wrote them. nvcc is given the preprocessed source."""

    kernels: tuple[Declaration, ...]  # as the compiler sees them: past macros and #if, with each overload
    own_kernels: tuple[Declaration, ...]  # those that are not in a header
    wrapper: str
    folder: Path
    preprocessed: dict[tuple[str, str], nvcc.Preprocessed] = field(compare=False)  # by target and version

    def compile(self, arch: str, declarations: str = "", pointer: str = "") -> Cubin:
        """`pointer` is C++ for the entry, such as "&scale<float>", and may use the `declarations`."""
        source = self._preprocessed(arch)
        text, _, type_headers = source.text.partition(_END_OF_SOURCE.encode())
        if not _TYPE_HEADERS.keys().isdisjoint(re.findall(r"\w+", pointer)):
            text += type_headers
        if pointer:
            signature = f"decltype(labkit::signature_of({pointer})) labkit_signature = {{}};"
            text += f'\n# 1 "<launch>"\n{declarations}\n__attribute__((device)) {signature}\n'.encode()
        return nvcc.compile_cubin(source, text, pointer)

    def _preprocessed(self, arch: str) -> nvcc.Preprocessed:
        if (key := (arch, nvcc.version())) not in self.preprocessed:
            for path, text in self.files:
                if not path.is_file() or read_source(path) != text:
                    raise CompileError(
                        f"nvcc {key[1]} must read the source again for {arch}, but {path} has changed or is "
                        f"gone. Make a new Kernel, with the option -arch={arch} if its files will not stay."
                    )
            self.preprocessed[key] = _preprocess(self.wrapper, arch, self.options, self.folder)
        return self.preprocessed[key]


def read(text: str, path: Path | None, options: str | Iterable[str]) -> WholeFile:
    """`path` is that of the file, if `text` came from one."""
    options = compiler_options.normalize_for_nvcc(options)
    if path is None:  # text finds its headers in the working folder
        options = ("-Xcompiler=-iquote.", *options)
    arch = compiler_options.split_arch(options)[0] or gpu_arch() or DEFAULT_ARCH
    # A file is included by its path, so that it finds its headers as it does under nvcc itself.
    wrapper, folder = _wrap(f'#include "{path}"' if path else text), Path.cwd()
    preprocessed = _preprocess(wrapper, arch, options, folder)
    stretches = [(file, _EXPANDED.sub(r"__\1__", code)) for file, code in preprocessed.own_code()]
    paths = dict.fromkeys(folder / file for file, _ in stretches if file)
    files = {each: read_source(each) for each in paths}
    own = [code for file, code in stretches if file == str(path or "")]
    return WholeFile(
        text,
        tuple((each.name, line_directive(str(each)) + files[each]) for each in files if each != path),
        options,
        tuple(files.items()),
        kernels=tuple(declared_kernels("".join(code for _, code in stretches))),
        own_kernels=tuple(declared_kernels("".join(own))),
        wrapper=wrapper,
        folder=folder,
        preprocessed={(arch, nvcc.version()): preprocessed},
    )


def _wrap(source: str) -> str:
    after = "".join(f"#include <{header}>\n" for header in dict.fromkeys(_TYPE_HEADERS.values()))
    before = read_source(_SIGNATURE).replace("#pragma once", "")  # pasted, as its path differs by machine
    return f"{before}\n{line_directive('<kernel>')}{source}\n\n{_END_OF_SOURCE}{after}"


def _preprocess(wrapper: str, arch: str, options: tuple[str, ...], folder: Path) -> nvcc.Preprocessed:
    return nvcc.preprocess(wrapper, arch, compiler_options.split_arch(options)[1], folder)

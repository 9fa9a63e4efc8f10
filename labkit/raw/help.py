"""What `kernel?` shows: its CUDA declaration, and how to launch it."""

import re
from collections.abc import Mapping

from labkit.raw.declarations import Declaration, Declared, Tokens
from labkit.raw.templates import deduced_from, example

_LAUNCHING = """\
grid and block are each a number, or a tuple of up to three. A third entry is the dynamic shared memory,
in bytes. Pass an array for a pointer. The kernel runs where its arrays are: on their GPU, or on the CPU."""
_NEEDLESS_SPACE = re.compile(r" (?=[,)\]\[>(<]|::|\.\.\.)|(?<=[(\[<]) |(?<=::) ")


def kernel_help(kernel: Declaration, given: Mapping[str, str]) -> str:
    """`given` holds the template arguments that `specialize` has set."""
    parts = [
        _declaration(kernel),
        f"Launch: {_launch(kernel, given)}",
        "\n".join(_template_note(kernel, each, given) for each in kernel.template if each.name),
        _LAUNCHING,
    ]
    return "\n\n".join(filter(None, parts))


def _declaration(kernel: Declaration) -> str:
    template = f"template <{', '.join(map(_as_written, kernel.template))}>\n" if kernel.template else ""
    parameters = "..." if kernel.parameters is None else ", ".join(map(_as_written, kernel.parameters))
    return f"{template}__global__ void {kernel.name}({parameters})"


def _as_written(parameter: Declared) -> str:
    text = re.sub(r" ([*&])", r"\1", _text(parameter.written))
    return f"{text} = {_text(parameter.default)}" if parameter.default else text


def _text(tokens: Tokens) -> str:
    return _NEEDLESS_SPACE.sub("", " ".join(tokens))


def _launch(kernel: Declaration, given: Mapping[str, str]) -> str:
    needed = [
        f"{each.name}={example(each)}"
        for each in kernel.template
        if not (each.name in given or each.default or each.is_pack or deduced_from(kernel, each))
    ]
    specialize = f".specialize({', '.join(needed)})" if needed else ""
    names = ["..."] if kernel.parameters is None else [each.name or "_" for each in kernel.parameters]
    return f"{kernel.short_name}{specialize}[grid, block]({', '.join(names)})"


def _template_note(kernel: Declaration, parameter: Declared, given: Mapping[str, str]) -> str:
    if parameter.name in given:
        return f"{parameter.name} is {given[parameter.name]}."
    if positions := deduced_from(kernel, parameter):
        assert kernel.parameters
        return f"{parameter.name} is the dtype of {kernel.parameters[positions[0]].name or 'its argument'}."
    return f"{parameter.name} is set by .specialize({parameter.name}={example(parameter)})."

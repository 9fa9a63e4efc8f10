"""Build docs/reference/api.md from the docstrings of labkit's public names. `make docs` runs this.

griffe parses the docstrings, which are in Google's style. They are read from the imported objects, because a
built-in op has no docstring in the source. In a docstring, `lk.name` and docs/page.md become links.
"""

import inspect
import posixpath
import re
import textwrap
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import griffe

import labkit as lk
from labkit.api.help import COMMON
from labkit.ops import BUILTINS

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "api.md"

# A method is on the page only if it is listed here. A class's docstring lists its attributes.
GROUPS = {
    "Making an op": """
        from_torch declare rounded fuse Traced positions concatenate stack flip elementwise grad to_torch
        Op Op.prepare Op.explain Op.steps""",
    "Checking": """
        check Verdict Verdict.require Verdict.expect_failure Failure impl Impl dense_only Precision
        Case Case.of check_exhaustive Survey Survey.plot assert_close ulp_distance kernelbench""",
    "Timing and comparing": """
        sweep suite Peer compare Comparison Comparison.to_markdown Comparison.slower_than
        profile Profile Profile.to_markdown tune Tuned""",
    "Runs": "Run Run.save Run.report Run.plot Run.explore load parse names",
    "Kernels": """
        Kernel Kernel.specialize Kernel.inspect load_ipython_extension Inspection Inspection.diff Difference
        get_backend Backend Backend.upload Backend.download Backend.synchronize Backend.describe
        Explanation Explanation.inspect Explanation.summary Tuning Launch Layout""",
    "Built-in ops": " ".join(sorted(BUILTINS)),
    "Errors": "Unsupported TraceError CompileError LaunchError BackendError",
}
NAMES = [name for names in GROUPS.values() for name in names.split()]

_OPENING = """\
<!-- Built from the docstrings by `make docs`. Edit those, not this file. -->

# Python API

Every public name of `import labkit as lk`. In Python, `help(lk.check)` or `lk.check?` shows the same text.
The terms are defined in docs/glossary.md."""
_INTRODUCTIONS = {
    "Built-in ops": "Each also takes `out=`, `tuning=` and `backend=`. `lk.Op` lists what they all share.",
}
_WIDTH = 100


def page() -> str:
    blocks = [_OPENING, "\n".join(["| Group | Names |", "|---|---|", *map(_contents, GROUPS)])]
    for group, names in GROUPS.items():
        blocks += [f"## {group}", _INTRODUCTIONS.get(group, "")]
        blocks += [block for name in names.split() for block in _entry(name)]
    return _linked("\n\n".join(filter(None, blocks))) + "\n"


def sections(name: str) -> list[griffe.DocstringSection]:
    docstring = griffe.Docstring(attrgetter(name)(lk).__doc__)
    return griffe.parse_google(
        docstring, warnings=False, returns_multiple_items=False, returns_named_value=False
    )


def _contents(group: str) -> str:
    names = [f"[`{name}`](#{_anchor(_title(name))})" for name in GROUPS[group].split() if "." not in name]
    return f"| [{group}](#{_anchor(group)}) | {', '.join(names)} |"


def _title(name: str) -> str:
    """Anchors ignore case, so `impl` keeps #impl, and `Impl` gets #impl-class."""
    return f"`{name}` (class)" if name != name.lower() and name.lower() in NAMES else f"`{name}`"


def _anchor(title: str) -> str:
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def _entry(name: str) -> Iterator[str]:
    parsed = sections(name)
    arguments = [x.name.lstrip("*") for each in parsed if each.kind == "parameters" for x in each.value]
    yield f"{'####' if '.' in name else '###'} {_title(name)}"
    if arguments or not inspect.isclass(attrgetter(name)(lk)):  # users never construct the other classes
        yield f"```text\n{_signature(name, arguments)}\n```"
    yield from map(_section, parsed)


def _signature(name: str, arguments: list[str]) -> str:
    """With only the documented arguments, and without annotations, most of which name internal types."""
    value = attrgetter(name)(lk)
    hidden = ("out", "backend", "tuning") if isinstance(value, lk.Op) else ()
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name in arguments and each.name not in hidden
    ]
    owner, _, method = name.partition(".")
    callee = f"{owner.lower()}.{method}" if method and not inspect.ismethod(value) else f"lk.{name}"
    call = callee + str(inspect.Signature(parameters)).replace("<factory>", "{}")
    return textwrap.fill(call, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _section(section: Any) -> str:
    match section.kind:
        case "text":
            return section.value
        case "admonition":
            return f"**{section.title}**\n\n{section.value.description}"
        case "returns":
            return f"**Returns:** {section.value[0].description}"
        case "raises":
            return "\n\n".join(f"**Raises `{x.annotation}`:** {x.description}" for x in section.value)
        case "parameters" | "attributes":
            shown = [x for x in section.value if x.description.removesuffix(".") not in COMMON]
            rows = [f"| `{x.name}` | {' '.join(x.description.split())} |" for x in shown]
            header = f"| {'Argument' if section.kind == 'parameters' else 'Attribute'} | Meaning |"
            return "\n".join([header, "|---|---|", *rows]) if rows else ""
    raise ValueError(f"Cannot render a docstring's section of {section.kind.value}.")


def _linked(text: str) -> str:
    def to_name(match: re.Match[str]) -> str:
        return f"[{match[0]}](#{_anchor(_title(match[1]))})" if match[1] in NAMES else match[0]

    def to_page(match: re.Match[str]) -> str:
        return f"[{match[0]}]({posixpath.relpath(match[0], 'docs/reference')})"

    return re.sub(r"docs/[\w/-]+\.md", to_page, re.sub(r"`lk\.([\w.]+)`", to_name, text))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""The names that a source gives its kernels and their parameters. Types are left to the compiler."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_NOT_CODE = re.compile(
    r"//(?:\\\n|[^\n])*|/\*.*?\*/|\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])'|^[ \t]*#(?:\\\n|[^\n])*",
    re.DOTALL | re.MULTILINE,
)
_TOKEN = re.compile(r"\w+|::|<<|<=|>=|==|\.\.\.|\S")
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__"}
_BUILT_IN_TYPES = {"void", "bool", "char", "short", "int", "long", "unsigned", "signed", "float", "double"}
_CLOSING = {"(": ")", "[": "]", "{": "}", "<": ">"}

Tokens = tuple[str, ...]


@dataclass(frozen=True)
class Declared:
    """A function or template parameter."""

    name: str
    type: Tokens  # without qualifiers: ("T", "*"), or ("typename",)
    default: Tokens

    @property
    def is_type(self) -> bool:
        return self.type in (("typename",), ("class",))


@dataclass(frozen=True)
class Declaration:
    name: str  # with its namespaces
    template: tuple[Declared, ...] = ()
    parameters: tuple[Declared, ...] | None = None  # None if a macro hides them
    max_threads: Tokens = ()  # the first argument of __launch_bounds__

    @property
    def short_name(self) -> str:
        return self.name.rpartition("::")[2]


def find_kernels(text: str) -> dict[str, Declaration]:
    """The `__global__` functions that `text` defines, by name."""
    tokens = tuple(_TOKEN.findall(_NOT_CODE.sub(" ", text)))
    kernels: dict[str, Declaration] = {}
    scopes: list[str] = []
    start = 0
    for position, token in enumerate(tokens):
        if token not in ("{", "}", ";"):
            continue
        head, start = tokens[start:position], position + 1
        if token == "{":
            if "__global__" in head and (kernel := _read_head(head, "".join(scopes))):
                kernels[kernel.name] = kernel
            namespace = "".join(head[head.index("namespace") + 1 :]) if "namespace" in head else ""
            scopes.append(f"{namespace}::" if namespace else "")
        elif token == "}" and scopes:
            scopes.pop()
    return kernels


def possible_kernel_names(text: str) -> set[str]:
    """Every name that a kernel of `text` may have, however broken the text is."""
    return {
        *re.findall(r"\b(\w+)\s*\(", text),
        *re.findall(r"\bvoid\s+(\w+)", text),
        *(each.short_name for each in find_kernels(text).values()),
    }


def has_kernel_macro(text: str) -> bool:
    """Whether a macro may define kernels that `find_kernels` cannot see."""
    return bool(re.search(r"#\s*define(?:\\\n|.)*__global__", text))


def _read_head(head: Tokens, scope: str) -> Declaration | None:
    unclosed = (")",) * (head.count("(") - head.count(")"))  # that error is the compiler's to report
    groups = list(_groups(head + unclosed))
    calls = [(name, inside) for name, bracket, inside in groups if bracket == "("]
    template = [inside for name, bracket, inside in groups if (name, bracket) == ("template", "<")]
    if not calls or template == [()]:  # a specialisation is reached through its template
        return None
    name, parameters = calls[-1]
    bounds = next((_split(inside) for name, inside in calls if name == "__launch_bounds__"), [])
    variadic = "..." in parameters
    return Declaration(
        scope + name,
        tuple(map(_read_parameter, _split(template[0]))) if template else (),
        None
        if variadic
        else tuple(_read_parameter(part) for part in _split(parameters) if part != ("void",)),
        bounds[0] if bounds else (),
    )


def _read_parameter(tokens: Tokens) -> Declared:
    equals = tokens.index("=") if "=" in tokens else len(tokens)
    words = [token for token in tokens[:equals] if token not in _QUALIFIERS]
    if "[" in words:  # T x[] is T* x
        bracket = words.index("[")
        words = [*words[: bracket - 1], "*", words[bracket - 1]]
    named = len(words) > 1 and words[-1].isidentifier() and words[-1] not in _BUILT_IN_TYPES
    return Declared(words.pop() if named else "", tuple(words), tokens[equals + 1 :])


def _groups(tokens: Tokens) -> Iterator[tuple[str, str, Tokens]]:
    """Each outermost bracket, as the token before it, the bracket, and what it holds."""
    opened = 0
    for position, depth in enumerate(_depths(tokens)):
        if depth == 0 and tokens[position] in _CLOSING:
            opened = position
        elif depth == 0 and tokens[position] in _CLOSING.values():
            yield tokens[opened - 1], tokens[opened], tokens[opened + 1 : position]


def _split(tokens: Tokens) -> list[Tokens]:
    commas = [
        position for position, depth in enumerate(_depths(tokens)) if (tokens[position], depth) == (",", 0)
    ]
    parts = zip([-1, *commas], [*commas, len(tokens)], strict=True)
    return [tokens[after + 1 : before] for after, before in parts if before > after + 1]


def _depths(tokens: Tokens) -> Iterator[int]:
    """How many brackets enclose each token. Within round brackets, < and > need not pair up."""
    awaited: list[str] = []
    for token in tokens:
        if awaited and token == awaited[-1]:
            awaited.pop()
        yield len(awaited)
        if token in _CLOSING and not (token == "<" and ")" in awaited):
            awaited.append(_CLOSING[token])

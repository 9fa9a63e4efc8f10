"""The names that a source gives its kernels and their parameters. Types are left to the compiler."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile

_NOT_CODE = re.compile(
    r'R"(\w*)\(.*?\)\1"|'
    r"//(?:\\\n|[^\n])*|/\*.*?\*/|\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])'|^[ \t]*#(?:\\\n|[^\n])*",
    re.DOTALL | re.MULTILINE,
)
_CALL_OR_PROTOTYPE = re.compile(r"\b\w+\s*\([^(){};]*\)\s*;(?!\s*\{)")
_TOKEN = re.compile(r"\.?\d(?:[eEpP][+-]|[\w.])*|\w+|::|<<|[<>=!]=|&&|\|\||->|\.\.\.|\S")
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__"}
_BUILT_IN_TYPES = {"void", "bool", "char", "short", "int", "long", "unsigned", "signed", "float", "double"}
_VALUE_TYPES = _BUILT_IN_TYPES | {"auto", "size_t", "int32_t", "int64_t", "uint32_t", "uint64_t"}
# Their brackets are no part of a declarator.
_OPERATORS = {"decltype", "alignas", "__align__", "__attribute__"}
_CLOSING = {"(": ")", "[": "]", "{": "}", "<": ">"}

Tokens = tuple[str, ...]


@dataclass(frozen=True)
class Declared:
    """A function or template parameter."""

    name: str
    type: Tokens  # without qualifiers: ("T", "*"), or ("typename",)
    default: Tokens
    written: Tokens  # all but the default

    @property
    def spelling(self) -> str:
        """Its type as overloads differ in it, such as "const float*"."""
        points_to_const = "*" in self.type and "const" in takewhile("*".__ne__, self.written)
        words = ("const", *self.type) if points_to_const else self.type
        return re.sub(r" ?(::|<) ?| ([*>,])", r"\1\2", " ".join(words))

    @property
    def is_type(self) -> bool:
        return self.type in (("typename",), ("class",))

    @property
    def is_pack(self) -> bool:
        return self.type[-1:] == ("...",)


@dataclass(frozen=True)
class Declaration:
    name: str  # with its namespaces
    template: tuple[Declared, ...] = ()
    parameters: tuple[Declared, ...] | None = None  # None if a macro hides them
    max_threads: Tokens = ()  # the first argument of __launch_bounds__
    namespaces: tuple[str, ...] = ()  # what opens each of those around it: "inline namespace v1"

    @property
    def short_name(self) -> str:
        return self.name.rpartition("::")[2]

    @property
    def label(self) -> str:
        """What tells it from its overloads, such as "scale(const float*, int)"."""
        types = [each.spelling for each in self.parameters or ()]
        return f"{self.name}({', '.join(types)})"


def find_kernels(text: str) -> dict[str, Declaration]:
    """The `__global__` functions that `text` defines, by name."""
    return {kernel.name: kernel for kernel in declared_kernels(text)}


def declared_kernels(text: str) -> Iterator[Declaration]:
    """Each definition of a `__global__` function, so a name may come more than once."""
    tokens = tuple(_TOKEN.findall(_NOT_CODE.sub(" ", text)))
    scopes: list[str] = []
    start = 0
    for position, token in enumerate(tokens):
        if token not in ("{", "}", ";"):
            continue
        head, start = tokens[start:position], position + 1
        if token == "{":
            if "__global__" in head and (kernel := _read_head(head, tuple(filter(None, scopes)))):
                yield kernel
            scopes.append(_namespace_opened(head))
        elif token == "}" and scopes:
            scopes.pop()


def possible_kernel_names(text: str) -> set[str]:
    """The names of the kernels that `text` sets out to define, however broken it is."""
    code = _CALL_OR_PROTOTYPE.sub(";", _NOT_CODE.sub(" ", text))
    names = {each.short_name for each in find_kernels(text).values()}
    for head in re.split(r"[{};]", code):
        start = re.search(r"__global__|\bvoid\s+\w", head)
        if start and "__device__" not in head:
            rest = head[start.start() :]
            names.update(re.findall(r"\bvoid\s+(\w+)", rest))
            names.update(re.findall(r"\b(?!__)(\w+)\s*\(", rest)[:1])
    return names


def has_kernel_macro(text: str) -> bool:
    """Whether a macro may define kernels that `find_kernels` cannot see."""
    return bool(re.search(r"#\s*define(?:\\\n|.)*__global__", text))


def has_host_code(text: str) -> bool:
    """Whether it has a `main` or a launch."""
    return bool(re.search(r"\bint\s+main\s*\(|<<<", _NOT_CODE.sub(" ", text)))


def _namespace_opened(head: Tokens) -> str:
    if "namespace" not in head:
        return ""
    place = head.index("namespace")
    keywords = "inline namespace" if "inline" in head[:place] else "namespace"
    return f"{keywords} {''.join(head[place + 1 :])}"


def _read_head(head: Tokens, namespaces: tuple[str, ...]) -> Declaration | None:
    unclosed = (")",) * (head.count("(") - head.count(")"))  # that error is the compiler's to report
    groups = list(_groups(head + unclosed))
    calls = [(name, inside) for name, bracket, inside in groups if bracket == "("]
    template = [inside for name, bracket, inside in groups if (name, bracket) == ("template", "<")]
    if not calls or template == [()]:  # a specialisation is reached through its template
        return None
    name, parameters = calls[-1]
    bounds = next((_split(inside) for name, inside in calls if name == "__launch_bounds__"), [])
    declared = (_read_parameter(part) for part in _split(parameters) if part != ("void",))
    scopes = (opening.rpartition(" ")[2] for opening in namespaces)
    return Declaration(
        "::".join([*filter(None, scopes), name]),
        tuple(map(_read_parameter, _split(template[0]))) if template else (),
        None if "..." in parameters else tuple(declared),
        bounds[0] if bounds else (),
        namespaces,
    )


def _read_parameter(tokens: Tokens) -> Declared:
    equals = next(iter(_outermost(tokens, "=")), len(tokens))
    words = tuple(token for token in tokens[:equals] if token not in _QUALIFIERS)
    default = tokens[equals + 1 :]
    place = _place_of_name(words)
    if place is None:
        return Declared("", words, default, tokens[:equals])
    before, after = words[:place], words[place + 1 :]
    if after[:1] == ("[",):  # T x[] is T* x
        after = ("*",)
    return Declared(words[place], before + after, default, tokens[:equals])


def _place_of_name(words: Tokens) -> int | None:
    """Where the name stands in `int n`, `T x[4]`, `float f(float)` or `float (*f)(float)`, if anywhere."""
    brackets = [place for place in _outermost(words, "(", "[") if words[place - 1] not in _OPERATORS]
    end = brackets[0] if brackets else len(words)
    if len(brackets) > 1 and words[end] == "(":
        end = words.index(")", end)
    if end < 2:
        return None
    word = words[end - 1]
    is_keyword = word in _BUILT_IN_TYPES or word in ("class", "typename")
    return end - 1 if word.isidentifier() and not is_keyword and words[end - 2] != "::" else None


def _outermost(tokens: Tokens, *wanted: str) -> list[int]:
    """The places of these tokens outside all brackets."""
    return [place for place, depth in enumerate(_depths(tokens)) if depth == 0 and tokens[place] in wanted]


def _groups(tokens: Tokens) -> Iterator[tuple[str, str, Tokens]]:
    """Each outermost bracket, as the token before it, the bracket, and what it holds."""
    opened = 0
    for position, depth in enumerate(_depths(tokens)):
        if depth == 0 and tokens[position] in _CLOSING:
            opened = position
        elif depth == 0 and tokens[position] in _CLOSING.values():
            yield tokens[opened - 1], tokens[opened], tokens[opened + 1 : position]


def _split(tokens: Tokens) -> list[Tokens]:
    commas = _outermost(tokens, ",")
    parts = zip([-1, *commas], [*commas, len(tokens)], strict=True)
    return [tokens[after + 1 : before] for after, before in parts if before > after + 1]


def _depths(tokens: Tokens) -> Iterator[int]:
    """How many brackets enclose each token. Within round brackets, < and > need not pair up."""
    awaited: list[str] = []
    values: set[str] = set()  # the names of template parameters that are not types
    for previous, token in pairwise(("", *tokens)):
        if awaited and token == awaited[-1]:
            awaited.pop()
        yield len(awaited)
        if previous in _VALUE_TYPES:
            values.add(token)
        is_comparison = token == "<" and (")" in awaited or previous in values or not previous.isidentifier())
        if token in _CLOSING and not is_comparison:
            awaited.append(_CLOSING[token])

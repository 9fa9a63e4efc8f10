"""Telling a secret: by the name that it is given, by its form, or by where it stands in a URL."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

_CREDENTIAL = re.compile(
    r"pass(word|wd|phrase)|(^|_)(pwd|secret|credential|cred|cookie)s?(_|$)|(secret|auth|authorization)$"
    r"|(api|access|auth|bearer|private|ssh|license|signing)_?(key|token)s?(_|$)"
)
# Kernels have tokens, keys and passes too, so under these names the value decides.
_TOKEN = re.compile(r"(?<!per_|pad_|eos_|bos_|unk_|sep_|cls_)(?<!mask_)token$")
_KEY = re.compile(r"(^|_)(keys?|tokens|pass|pat|sig|signature)$")
_SWITCH = re.compile(r"|none|null|true|false|yes|no|on|off|0|1", re.IGNORECASE)
_COUNT = re.compile(r"[-\[(]?\d{1,7}([\s.,^*x]+\d{1,7})*[\])KMG]?")
_PLAIN_WORD = re.compile(r"[a-z]+(8|16|32|64|128)?|\d{1,10}[a-zA-Z]?|\d+(x\d+)+|[A-Z]?")

_NAME = r"(?P<name>[A-Za-z_][\w-]{0,63})"
_QUOTED = r"""(?P<quote>["'])(?P<secret>(?:\\.|(?!(?P=quote))[^\\\n]){1,4096})(?P=quote)"""
_BARE = r"""(?P<secret>[^\s"'`,;&<>()\[\]{}]{1,4096}+)(?![(\[])"""
_OPTION = r"(?<!\S)(?:-p +|--parameter +|--)"
# A value is only looked ahead at, as it may hold further names. `token = x` is left, being code.
_NAMED = [
    re.compile(rf"""(?<![\w-])-*{_NAME}["']?(?= *(?:: *\w+ *=|[:=]) *{_QUOTED})"""),
    re.compile(rf"(?<![\w-])-*{_NAME}(?:=|(?<!\btoken): (?!str\b))(?={_BARE})"),
    re.compile(rf"{_OPTION}{_NAME} +(?={_QUOTED})"),
    re.compile(rf"{_OPTION}{_NAME} +(?!-)(?={_BARE})"),
]
_ISSUED = (
    r"hf_(?:[A-Z0-9]{5}|[A-Za-z0-9]{16})",
    r"(?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|nvapi-|wandb_v1_|[sr]k_(?:live|test)_)[\w-]{6}",
    r"sk-(?=[\w-]*[A-Z0-9])[\w-]{8}",
    r"A[KS]IA[A-Z0-9]{12}|AIza[\w-]{20}|pypi-AgE|npm_[A-Za-z0-9]{20}",
    r"eyJ[\w-]{8,}\.[\w-]+\.",
)
_FORMS = [
    re.compile(rf"(?<![A-Za-z0-9])(?P<secret>(?:{'|'.join(_ISSUED)})[\w-]*)"),
    re.compile(r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z))", re.DOTALL),
    re.compile(r"(?:\bBearer|(?i:authorization)\W{1,4}[A-Za-z]+) (?P<secret>[\w.~+/=-]{6,})"),
    re.compile(r"""://(?P<secret>[^\s/"'<>]+)@"""),
    re.compile(r"""://[^\s/:"'<>]*:(?!\d+/)(?P<secret>[^\s"<>]{1,256})@"""),
    re.compile(r"""://[^\s?"'<>]{1,2048}\?(?P<secret>[^\s"'<>)]+)"""),
    re.compile(r"(?:hooks\.slack\.com/services|/api/webhooks)/(?P<secret>[\w/-]+)"),
]
_HEX_KEY = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def is_secret(name: str, value: str) -> bool:
    name = _snake_case(name)
    if _CREDENTIAL.search(name):
        return not _SWITCH.fullmatch(value)
    if _TOKEN.search(name):
        return not (_SWITCH.fullmatch(value) or _COUNT.fullmatch(value))
    if _KEY.search(name) and len(value) >= 8:
        return not all(map(_PLAIN_WORD.fullmatch, re.split(r"[\W_]+", value)))
    return False


def inner_name(outer: str, key: object) -> str:
    """What a mapping's value counts as called: all that lies under "credentials" is one."""
    return outer if _CREDENTIAL.search(_snake_case(outer)) else str(key)


def secret_spans(text: str, in_script: bool = False) -> Iterator[tuple[int, int]]:
    """In JavaScript, a value without quotes is code."""
    for pattern in _NAMED[:1] if in_script else _NAMED:
        for match in pattern.finditer(text):
            if is_secret(match["name"], match["secret"]):
                yield match.span("secret")
    for pattern in _FORMS:
        yield from (match.span("secret") for match in pattern.finditer(text))


def secrets_among(parameters: Any, name: str = "") -> Iterator[str]:
    """At any depth. Here a random-looking word counts too; in other text it would be a hash or a symbol."""
    if isinstance(parameters, Mapping):
        for key, value in parameters.items():
            yield from secrets_among(value, inner_name(name, key))
    elif isinstance(parameters, list | tuple | set):
        for value in parameters:
            yield from secrets_among(value, name)
    else:
        text = str(parameters).strip()
        if is_secret(name, text):
            yield text
        yield from (text[start:end] for start, end in secret_spans(text))
        yield from filter(_looks_random, re.findall(r"[\w+-]{16,}", text))
        yield from filter(_looks_random, re.findall(r"^[A-Za-z0-9+][A-Za-z0-9+/]{31,}=*$", text))


def _looks_random(word: str) -> bool:
    """Random text changes between digits, capitals and small letters far more often than a name does."""
    for run in re.findall(r"[A-Za-z0-9]{16,}", word):
        pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)
        if 3 * len(pieces) >= len(run) and not _PLAIN_WORD.fullmatch(run):
            return True
    return bool(_HEX_KEY.search(word))


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()

"""Taking secrets and absolute paths out of what goes into a run's folder, which people share."""

import hashlib
import html
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from numbers import Number
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus

from labkit.runs.rows import Row
from labkit.runs.secrets import inner_name, is_secret, secret_spans

REDACTED, ELIDED = "[redacted]", ".../"
SHORTEST_SOUGHT = 4  # a shorter secret is taken out only beside its name, or it would take other text along

_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # a traceback has these in the middle of its words
_DATA_URL = re.compile(r"(;base64,\n?(?:[A-Za-z0-9+/]{76}\\?\n)*[A-Za-z0-9+/=]+)")  # Matplotlib wraps its own
_SCRIPT = re.compile(r"(<script\b.*?</script>)", re.DOTALL | re.IGNORECASE)
_BINARY_OUTPUT = re.compile(r"image/(?!svg).*|application/pdf")
_SEGMENT = r"(?:[\w.@%+~=-]|\\_)+"
_PATH_START = r"(?:(?<![\w/.~+)\]}])|(?<=\\[nt])|(?<=-[IL])|(?<=-isystem)|(?<=://)(?=/))"
_LIKE_CODE = re.compile(r"/[^/]+/(?:[gim]|g[im]|ig)|[/\d.]+")  # a regular expression, or divisors
_QUOTED_PATH = r"""(?:^|(?<=["'`]))/[\w.][^"'`\n:,/]*/[^"'`\n:,]*(?=["'`]|\Z)"""  # which may hold spaces

_withheld: tuple[str, ...] = ()


@contextmanager
def withholding(secrets: Iterable[str]) -> Iterator[None]:
    """Have these taken out wherever they turn up, in the whole process."""
    global _withheld
    before, _withheld = _withheld, (*_withheld, *secrets)
    try:
        yield
    finally:
        _withheld = before


def withheld() -> tuple[str, ...]:
    """Those, and the environment's, where a short value is a setting such as AUTH=basic."""
    named = (value for name, value in os.environ.items() if len(value) >= 8 and is_secret(name, value))
    return tuple(sorted({*_withheld, *(value for value in named if not os.path.exists(value))}))


def redacted(value: Any, name: str = "") -> Any:
    """Text, or a copy of nested lists and mappings. `name` is what the value is called, if anything."""
    return _redacted(value, name, withheld())


def without_secrets(text: str) -> str:
    """For the terminal, where a path is of use."""
    return _without_secrets(text, withheld(), tagged=False)


def shared_path(name: str) -> str:
    """Relative to the working directory, if it lies there and that gives no user's name away."""
    path = Path(name)
    if not path.is_absolute():
        return name
    is_near = path.is_relative_to(Path.cwd()) and not Path.home().parent.is_relative_to(Path.cwd())
    return str(path.relative_to(Path.cwd())) if is_near else ELIDED + path.name


def is_redacted(value: Any) -> bool:
    return REDACTED in str(value) or ELIDED in str(value)


def redacted_rows(rows: Iterable[Row]) -> list[Row]:
    """Rows that differ only in what is taken out must stay apart, or one would stand in for the other."""
    known = withheld()
    shared = []
    for row in rows:
        names = {name: _text(row[name], known, tagged=True) for name in ("case", "impl")}
        resume_key = {"key": row["key"]} if "key" in row else {}
        shared.append(_record(row, known) | names | resume_key)
    return shared


def redacted_verdicts(verdicts: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    known = withheld()
    return [_record(verdict, known) for verdict in verdicts]


def redacted_meta(meta: Mapping[str, Any]) -> dict[str, Any]:
    shared = _record(meta, withheld())
    if errors := meta.get("failed_notebooks"):  # a notebook may be called "auth"
        shared["failed_notebooks"] = {name: redacted(error) for name, error in errors.items()}
    return shared


def _record(record: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    own = ("status", "backend", "method", "notebook", "pending_notebooks", "samples_us")
    return {name: value if name in own else _redacted(value, name, known) for name, value in record.items()}


def _redacted(value: Any, name: str, known: tuple[str, ...]) -> Any:
    if isinstance(value, Mapping):
        long = tuple(
            each for each in known if len(each) >= 8
        )  # "data" would take a notebook's own keys along
        return {
            _redacted(key, "", long): _redacted(item, inner_name(name, key), known)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set):
        return [_redacted(item, name, known) for item in value]
    if value is None or _BINARY_OUTPUT.fullmatch(name):
        return value
    text = str(value)
    if is_secret(name, text):
        return REDACTED
    if isinstance(value, Number):
        return value
    shared = _text(text, known, tagged=False, is_script=name == "application/javascript")
    return value if shared == text else shared


@lru_cache(maxsize=4096)  # rows repeat their cells, and a notebook is saved after each of its own
def _text(text: str, known: tuple[str, ...], tagged: bool, is_script: bool = False) -> str:
    plain, shared = _COLOUR.sub("", text), ""
    for number, part in enumerate(_SCRIPT.split(plain)):
        in_script = is_script or number % 2 == 1
        pieces = _DATA_URL.split(part)
        pieces[::2] = [
            _without_paths(_without_secrets(piece, known, tagged, in_script), tagged, in_script)
            for piece in pieces[::2]
        ]
        shared += "".join(pieces)
    return text if shared == plain else shared


def _without_secrets(text: str, known: tuple[str, ...], tagged: bool, in_script: bool = False) -> str:
    found = [match.span() for pattern in _spellings(known) for match in pattern.finditer(text)]
    pieces, position = [], 0
    for start, end in sorted([*found, *secret_spans(text, in_script)], key=lambda span: (span[0], -span[1])):
        secret = text[start:end]
        if start >= position and not secret.startswith(REDACTED):
            pieces += [text[position:start], REDACTED, _tag(secret) if tagged else ""]
            position = end
        elif start < position:
            position = max(position, end)
    return "".join(pieces) + text[position:]


@lru_cache(maxsize=8)
def _spellings(secrets: tuple[str, ...]) -> list[re.Pattern[str]]:
    """Each as a URL, a page or JSON holds it, and with the backslashes of a repr or of Markdown."""
    patterns = []
    for secret in secrets:
        if len(secret) >= SHORTEST_SOUGHT:
            encoded = secret.encode(errors="surrogateescape")
            spellings = {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]}
            spellings |= {
                quote(encoded),
                quote_plus(encoded),
                html.escape(secret),
                html.escape(secret, False),
            }
            pattern = "|".join(r"\\?".join(map(re.escape, each)) for each in sorted(spellings, key=len)[::-1])
            is_short = len(secret) < 8  # and so may be a part of an ordinary word
            patterns.append(rf"(?<![^\W_])(?:{pattern})(?![^\W_])" if is_short else pattern)
    return list(map(re.compile, patterns))


def _without_paths(text: str, tagged: bool, in_script: bool) -> str:
    if "/" not in text:
        return text
    home = os.path.expanduser("~")

    def shortened(match: re.Match[str]) -> str:
        path = match[0].rstrip("/")
        if path == home:  # its last part is the user's name
            return "~"
        if (in_script or _LIKE_CODE.fullmatch(path)) and not _starts_in_a_folder(path):
            return match[0]
        folder, name = os.path.split(path)
        if folder == "/" and not (re.search(r"\.[a-z]{2,5}$", name) or os.path.exists(path)):
            return match[0]  # such as the divisor in "x /n"
        return f"{ELIDED}{name}{_tag(folder) if tagged else ''}"

    own = re.escape(home) + r"(?![\w.-])" if home != "/" else "(?!)"  # it may hold spaces, or be /root
    bare = rf"{own}(?:/{_SEGMENT})*|/{_SEGMENT}(?:/+{_SEGMENT})+|/[A-Za-z][\w.-]*+(?!>)"
    return re.sub(rf"{_QUOTED_PATH}|{_PATH_START}(?:{bare})", shortened, text)


def _starts_in_a_folder(path: str) -> bool:
    first = re.match(r"/\w[\w.-]*/", path)
    return first is not None and os.path.isdir(first[0])


@lru_cache(maxsize=1024)
def _tag(text: str) -> str:
    """A slow hash, so that it is of little use in guessing the text."""
    digest = hashlib.pbkdf2_hmac("sha256", text.encode(errors="replace"), b"labkit", 50_000)
    return f"#{digest[:4].hex()}"

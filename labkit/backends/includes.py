"""A source with a snapshot of the user's headers, so that its content is all that a compile reads."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"(?P<near>[^"\n]+)"|<(?P<far>[^>\n]+)>)', re.MULTILINE)
_SEARCH_OPTION = re.compile(r"(?:-I=?|--include-path=)\s*(.+)")


@dataclass(frozen=True)
class Unit:
    """What a compiler is given: a text, headers as (name, text), and options that name no folder."""

    text: str
    headers: tuple[tuple[str, str], ...] = ()
    options: tuple[str, ...] = ()
    files: tuple[tuple[Path, str], ...] = ()  # what was read to make it, as (path, text)

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.text, *(text for _, text in self.headers))


def gather(source: str | Unit, options: Iterable[str] = (), folder: Path | None = None) -> Unit:
    """Read what `source` includes from `folder` and the -I folders. Other headers are the toolchain's."""
    if isinstance(source, Unit):
        return Unit(source.text, source.headers, (*source.options, *options), source.files)
    options = tuple(options)
    search = [Path(match[1]) for option in options if (match := _SEARCH_OPTION.fullmatch(option))]
    names: dict[Path, str] = {}
    unread: list[Path] = []

    def redirect(text: str, beside: Path | None) -> str:
        def rename(include: re.Match[str]) -> str:
            name = Path(include["near"] or include["far"])
            folders = [beside, *search] if beside and include["near"] else search
            candidates = [name] if name.is_absolute() else [place / name for place in folders]
            path = next((candidate.resolve() for candidate in candidates if candidate.is_file()), None)
            if path is None:
                return include[0]
            if path not in names:
                names[path] = f"labkit_header_{len(names)}.h"
                unread.append(path)
            return f'#include "{names[path]}"'

        return _INCLUDE.sub(rename, text) if "include" in text else text

    text, headers = redirect(source, folder), []
    files: dict[Path, str] = {}
    while unread:
        path = unread.pop()
        files[path] = read_source(path)
        headers.append((names[path], line_directive(str(path)) + redirect(files[path], path.parent)))
    others = tuple(option for option in options if not _SEARCH_OPTION.fullmatch(option))
    return Unit(text, tuple(headers), others, tuple(files.items()))


def read_source(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} holds null bytes, as a file in UTF-16 does. Save it as UTF-8.")
    return text


def line_directive(origin: str, line: int = 1) -> str:
    """Makes the compiler report the following text under this name, from this line on."""
    escaped = origin.replace("\\", "\\\\").replace('"', '\\"')
    return f'#line {line} "{escaped}"\n'

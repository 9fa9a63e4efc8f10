"""What a resume key takes from the disk: installed libraries, compiled extensions and source files."""

import hashlib
import importlib.metadata
import importlib.util
import re
import site
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

from labkit.backends.includes import gather, read_source

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARY_FOLDERS = (site.getusersitepackages(), *site.getsitepackages())
_CODE_FILE = re.compile(r"\S*\.(?:(?P<text>cu|cuh|h|hpp|c|cc|cpp)|ptx|cubin|fatbin|so)")
_OWN_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*([^<\s]\S*)", re.MULTILINE)
_SEARCH_OPTION = re.compile(r"(?:^|\s)(?:-I(?!nf|NF)|--include-path)")


class Unfollowable(Exception):
    """The rows depend on something that the key cannot hold."""


def release(module: str) -> str:
    """The name and build of the installed library that holds `module`, or "" for the user's own code."""
    package = module.partition(".")[0]
    if package == "labkit" or package in sys.builtin_module_names:
        return package
    if package in ("", "__main__") or not (file := _location(package)):
        return ""
    if "site-packages" in file.parts or any(map(file.is_relative_to, _LIBRARY_FOLDERS)):
        return _installed_release(package)
    return package if file.name == "frozen" or file.is_relative_to(_STANDARD_LIBRARY) else ""


def extension_bytes(module: ModuleType | None) -> bytes | None:
    """The file of a compiled module, such as torch's `load_inline` makes. None for any other module."""
    file = vars(module).get("__file__") if module else None
    return Path(file).read_bytes() if isinstance(file, str) and file.endswith(".so") else None


def files_named(text: str) -> list[str | bytes]:
    """The contents of the code that `text` is the path of, or that it includes as C++."""
    if match := _CODE_FILE.fullmatch(text):
        path = Path(text).expanduser()  # if it is a part of a path, reading it raises
        return [path.read_bytes(), *(_headers(read_source(path), path.parent) if match["text"] else ())]
    if _SEARCH_OPTION.search(text):
        raise Unfollowable(text)
    return [*_headers(text, Path.cwd())] if "include" in text else []


def _headers(source: str, folder: Path) -> list[str]:
    unit = gather(source, folder=folder)
    found = {f'"{name}"' for name, _ in unit.headers}
    if lost := {name for text in unit.texts for name in _OWN_INCLUDE.findall(text)} - found:
        raise Unfollowable(lost)
    return [text for _, text in unit.headers]


def _location(package: str) -> Path | None:
    loaded = sys.modules.get(package)
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(package)
    location = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return Path(location) if location else None


@cache
def _installed_release(package: str) -> str:
    """With a hash of its list of files, since the user's own package is reinstalled under one version."""
    distributions = []
    with suppress(ImportError):
        distributions = [importlib.metadata.distribution(package)]
    distributions = distributions or [*map(importlib.metadata.distribution, _providers().get(package, ()))]
    builds = sorted(f"{each.version} {each.read_text('RECORD')}" for each in distributions)
    return f"{package} {hashlib.sha256(repr(builds).encode()).hexdigest()}" if builds else ""


_providers = cache(importlib.metadata.packages_distributions)  # it reads every distribution

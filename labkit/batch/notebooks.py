"""Finding notebooks, and giving each the parameters that it declares."""

import ast
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import labkit
from labkit.cases.spelling import parse_dtypes, parse_names, parse_shapes, parse_value
from labkit.errors import unknown_name

MAIN_JOB = ("tour", "sweep")


@dataclass(frozen=True)
class Notebook:
    path: Path
    defaults: dict[str, Any]  # of its parameters; None where the default is no literal
    code: str

    @property
    def name(self) -> str:
        return self.path.stem


def builtin_notebooks() -> dict[str, Path]:
    package = Path(labkit.__file__).resolve().parent
    in_wheel, in_checkout = package / "notebooks", package.parent / "notebooks"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.ipynb"))}


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the built-in notebooks that `folder` lacks, and return the copies."""
    folder.mkdir(parents=True, exist_ok=True)
    lacking = [path for path in builtin_notebooks().values() if not (folder / path.name).exists()]
    return [Path(shutil.copyfile(path, folder / path.name)) for path in lacking]


def find_notebooks(names: Sequence[str]) -> list[Notebook]:
    """Each name is a path, or a built-in notebook's name."""
    paths = list(dict.fromkeys(_locate(name) for name in names or MAIN_JOB))
    for path in paths:
        if twin := next((other for other in paths if other.stem == path.stem and other != path), None):
            raise ValueError(f"{path} and {twin} have the same name, which labels their rows. Rename one.")
    return [_read(path) for path in paths]


def assign_parameters(
    notebooks: Sequence[Notebook], given: Mapping[str, Any], inherited: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Each notebook's share of the parameters. Raises for a bad value, or a given name that none declares."""
    declared = dict.fromkeys(name for notebook in notebooks for name in notebook.defaults)
    for name in given:
        if name not in declared:
            raise unknown_name("parameter", name, declared)
    values = {**inherited, **given}
    shares = [
        {name: _value(notebook, name, value) for name, value in values.items() if name in notebook.defaults}
        for notebook in notebooks
    ]
    for notebook, share in zip(notebooks, shares, strict=True):
        if notebook.path == builtin_notebooks().get("sweep"):
            _require_cases(notebook.defaults | share)
    return shares


def _require_cases(values: Mapping[str, Any]) -> None:
    """The sweep notebook's parameters are `sweep`'s own, so they can also be tried together."""
    from labkit.bench.sweep import list_cases

    ops, shapes, dtypes, layouts, params, cases = itemgetter(
        "ops", "shapes", "dtypes", "layouts", "params", "cases"
    )(values)
    try:
        list_cases(ops, shapes, dtypes, layouts, params, cases, "host")
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from error


def _locate(name: str) -> Path:
    path, builtins = Path(name).expanduser(), builtin_notebooks()
    if path.is_file():
        return path.resolve()
    if name in builtins:
        return builtins[name]
    if path.name == name and not path.suffix:
        raise unknown_name("notebook", name, builtins)
    hint = f" The built-in one is named {path.stem!r}." if path.stem in builtins else ""
    raise FileNotFoundError(f"There is no notebook at {path}.{hint}")


def _read(path: Path) -> Notebook:
    import nbformat

    try:
        cells = nbformat.reads(path.read_text(encoding="utf-8"), as_version=4).cells
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise ValueError(f"{path} is not a Jupyter notebook: {error}") from None
    code = [cell for cell in cells if cell.cell_type == "code"]
    # papermill injects its values after the first such cell.
    declarations = next((cell.source for cell in code if "parameters" in cell.metadata.get("tags", ())), "")
    try:
        defaults = _assignments(re.sub(r"(?m)^[%!].*", "", declarations))
    except SyntaxError as error:
        raise ValueError(f"{path}: line {error.lineno} of its parameters cell: {error.msg}.") from None
    return Notebook(path, defaults, "\n".join(cell.source for cell in code))


def _assignments(source: str) -> dict[str, Any]:
    """papermill's own reader skips any line with a second "=", so Python's is used."""
    defaults = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            try:
                value = ast.literal_eval(statement.value or "None")
            except (ValueError, TypeError):
                value = None
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    defaults[node.id] = value
    return defaults


def _value(notebook: Notebook, name: str, value: Any) -> Any:
    default = notebook.defaults[name]
    if isinstance(value, str) and value.strip().lower() in ("none", "null") and not isinstance(default, str):
        return None
    check = _checks(notebook).get(name)
    # A parameter whose own default fails the check means something else by that name.
    if check and value is not None and (default is None or _passes(check, default)):
        check(value)
    # Shapes stay text for their own reader: to it "[64, 128]" is one shape, and [64, 128] two.
    is_tuple = isinstance(default, tuple) and str(value).lstrip().startswith("(")
    stays_text = isinstance(default, str) or ("shape" in name and not is_tuple)
    value = _like(default, value)
    value = value if stays_text else parse_value(value)
    if isinstance(default, bool) and value not in (True, False, None):  # any other text would count as true
        raise ValueError(f"{name} is a switch in {notebook.name}. Write true or false, not {value!r}.")
    return value


def _like(default: Any, value: Any) -> Any:
    """A file's 10.0 as 10, where the default holds integers alone. JSON has one kind of number."""
    if isinstance(value, list):
        return [_like(default, item) for item in value]
    usual = default if isinstance(default, list | tuple) else [default]
    is_count = {type(item) for item in usual} == {int}
    return int(value) if is_count and isinstance(value, float) and value.is_integer() else value


def _checks(notebook: Notebook) -> dict[str, Callable[[Any], object]]:
    from labkit.bench.case_tables import read_case_table
    from labkit.cases.layouts import arrange
    from labkit.frameworks import ADAPTERS
    from labkit.ops import BUILTINS

    def foreign(value: Any) -> list[str]:
        """A name in quotes in the notebook may be one that it defines."""
        names = parse_names(value)
        return [name for name in names if not re.search(f"[\"']{re.escape(name)}[\"']", notebook.code)]

    def among(what: str, known: Sequence[str], value: Any) -> None:
        for name in foreign(value):
            if name.lower() not in known:
                raise unknown_name(what, name, known)

    def ops(value: Any) -> None:
        among("op", list(BUILTINS), value)

    def layouts(value: Any) -> None:
        for name in foreign(value):
            arrange(name, [(2, 2)])

    def cases(path: Any) -> None:
        if str(path).lower().endswith((".csv", ".tsv", ".txt")):
            table = read_case_table(path)
            ops([case["op"] for case in table if "op" in case])
            layouts([case["layout"] for case in table if "layout" in case])

    def peers(value: Any) -> None:
        among("peer", list(ADAPTERS), parse_value(value) or [])

    def backend(value: Any) -> None:
        if value not in ("cuda", "host") and foreign(value):
            raise unknown_name("back end", value, ["cuda", "host"])

    def seed(value: Any) -> None:
        number = parse_value(value)
        if not isinstance(number, int | float) or number < 0 or number % 1:
            raise ValueError(f"seed must be a whole number, 0 or more, not {value!r}.")

    singular = {"op": ops, "layout": layouts, "shape": parse_shapes, "dtype": parse_dtypes}
    plural = {f"{name}s": check for name, check in singular.items()}
    others = {"cases": cases, "peers": peers, "row_peers": peers, "seed": seed, "backend": backend}
    return {**singular, **plural, **others}


def _passes(check: Callable[[Any], object], value: Any) -> bool:
    try:
        check(value)
    except (ValueError, TypeError, OSError):
        return False
    return True

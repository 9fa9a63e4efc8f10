"""A row of results: one impl on one case."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

Row: TypeAlias = dict[str, Any]
Key = TypeVar("Key", bound=Hashable)

COLUMNS: dict[str, type] = {
    "case": str,
    "name": str,
    "suite": str,
    "op": str,
    "impl": str,
    "peer": bool,
    "precision": str,
    "backend": str,
    "device": str,
    "shape": str,
    "dtype": str,
    "out_dtype": str,
    "layout": str,
    "params": str,
    "values": str,
    "elements": int,
    "bytes": int,
    "status": str,
    "detail": str,
    "checked": str,
    "guarded": bool,
    "max_ulp": int,
    "bound_used": float,
    "time_us": float,
    "spread_pct": float,
    "host_us": float,
    "gbps": float,
    "copy_gbps": float,
    "pct_of_copy": float,
    "flops": int,
    "tflops": float,
    "products": str,
    "peak_tflops": float,
    "pct_of_limit": float,
    "limit": str,
    "unrated": str,
    "method": str,
    "warning": str,
    "by_rows": bool,
    "extra": bool,
    "both_passes": bool,
}
_BATCH_COLUMNS = {"notebook": str, "sweep": int, "key": str, "worker": str, "worker_files": str}
KNOWN_COLUMNS = COLUMNS | _BATCH_COLUMNS | {"unverified": str}

TIMED = ("ok", "inexact")
FAULTS = ("crashed", "timeout", "out_of_memory")
STATUSES = (*TIMED, "unsupported", "wrong", "error", "inconclusive", *FAULTS)
MAX_ULP = 2**64 - 1  # the distance from NaN to a number


def complete(row: Mapping[str, Any]) -> Row:
    """A copy with every column, in plain Python types. A missing number is None."""
    full = dict.fromkeys(COLUMNS) | dict(row)
    for column, value in full.items():
        if kind := KNOWN_COLUMNS.get(column):
            full[column] = _as_kind(value, kind)
    samples = full.pop("samples_us", None)
    return full | {"samples_us": [] if samples is None else [float(sample) for sample in samples]}


def _as_kind(value: Any, kind: type) -> Any:
    if value is None or (kind is not str and not math.isfinite(value)):
        return kind() if kind in (str, bool) else None
    return kind(value)


def column_names(rows: Iterable[Row]) -> list[str]:
    """COLUMNS, then any others that the rows carry. Samples and profiles are in run.json."""
    names = dict.fromkeys(COLUMNS) | {name: None for row in rows for name in row}
    return [name for name in names if name not in ("samples_us", "profile")]


def case_id(row: Row) -> tuple[str, int, str]:
    """What the rows share that were timed together, round by round."""
    return row.get("notebook") or "", row.get("sweep") or 0, row["case"]


def sweep_id(row: Row) -> tuple[str, int]:
    return case_id(row)[:2]


def identity(row: Row) -> tuple[str, int, str, str]:
    return *case_id(row), row["impl"]


def rows_by_case(rows: Iterable[Row]) -> list[dict[str, Row]]:
    """For each case, its contenders' rows by impl."""
    return [{row["impl"]: row for row in group} for group in grouped(rows, case_id).values()]


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """In order of first appearance."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def is_timed(row: Row) -> bool:
    return row["status"] in TIMED and (row["time_us"] or 0) > 0


def same_passes(row: Row, other: Row) -> bool:
    """A backward pass alone has no speed-up over both passes, nor they over it."""
    return bool(row["both_passes"] == other["both_passes"])


def is_failure(row: Row) -> bool:
    """A peer that is wrong or raises is a finding about that peer. A fault is a failure whoever caused it."""
    return row["status"] in FAULTS or (
        row["status"] in ("wrong", "error", "inconclusive") and not row["peer"]
    )


def worst_first(rows: Iterable[Row]) -> list[Row]:
    """So that what is wrong is said before what was only skipped."""
    mild = ("inconclusive", "inexact", "unsupported", "ok")
    return sorted(rows, key=lambda row: mild.index(row["status"]) if row["status"] in mild else -1)


def is_under_test(row: Row) -> bool:
    return not (row["peer"] or row["extra"])


def under_test(rows: Sequence[Row]) -> Sequence[Row]:
    """All but those that are there for comparison, unless there are no others."""
    return list(filter(is_under_test, rows)) or rows


def device_label(row: Row) -> str:
    """The device's name, which for a CPU always says "host"."""
    device: str = row["device"]
    if row["backend"] != "host" or device.startswith("host"):
        return device
    return f"host ({device})" if device else "host"


def precisions_of(rows: Iterable[Row]) -> str:
    """Of one impl's rows. An inexact peer may have another in each."""
    found = dict.fromkeys(row["precision"] for row in rows if is_timed(row))
    said = " or ".join(filter(None, found))
    return f"{said} in some cases" if said and "" in found else said


def with_precision(impl: str, precision: str) -> str:
    return f"{impl} ({precision})" if precision else impl


def limit_label(row: Row) -> str:
    """What binds: "memory", or such as "bfloat16 products"."""
    return f"{row['products']} products" if row["limit"] == "products" else str(row["limit"])


def case_label(row: Row) -> str:
    return str(row["name"] or row["case"])

"""The templates, and what every one of them says first about a run."""

import base64
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from labkit.report import tables
from labkit.report.plots import suitable_plots
from labkit.report.sections import distinct, split
from labkit.runs.results import Run, standing
from labkit.runs.rows import Row, case_id, case_label, device_label, grouped, is_failure, under_test
from labkit.runs.speedup import PAIRED_FLOOR
from labkit.runs.standing import Standing, subject
from labkit.text import markdown

MAX_SECTIONS, MAX_ROWS = 4, 200  # in a cell's output, which is saved in its notebook
PERCENT_NOTE = (
    '"% of copy" is a case\'s bandwidth (the bytes that it must read and write, divided by its time) as a '
    "percent of copy speed, which is measured in the same run. Small cases fall far short of it, and one "
    "that mostly reads or mostly writes can pass 100."
)
LIMIT_NOTE = (
    '"% of limit" is the larger of that and the percent of the device\'s peak TFLOP/s, which is measured for '
    "matrix products in the impl's precision."
)


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def run_html(run: Run) -> str:
    """A run as a cell's output: the table, and the plots that suit it."""
    sections = split(run.rows)
    shown = [(section, suitable_plots(section)) for section in sections[:MAX_SECTIONS]]
    return render("cell.html", **overview(run), shown=shown, hidden=len(sections) - len(shown))


def overview(run: Run) -> dict[str, Any]:
    """The outcome, the cautions and the failures."""
    found = standing(run)
    stopped = found.failed_notebooks
    facts = [f"{markdown.count(len(stopped), 'notebook')} stopped early"] if stopped else []
    if found.pending_notebooks:
        facts.append(f"not run to the end: {', '.join(found.pending_notebooks)}")
    if found.rejections:
        facts.append(f"rejected: {_first_few(map(subject, found.rejections))}")
    if in_earnest := len(run.verdicts) - len(found.intended):
        facts.append(f"{in_earnest - len(found.rejections)} of {markdown.count(in_earnest, 'check')} passed")
    if found.intended:
        facts.append(f"{markdown.count(len(found.intended), 'deliberate mistake')} caught")
    if run.rows:
        statuses = Counter(map(_status, run.rows))
        tally = ", ".join(f"{number:,} {status}" for status, number in statuses.items())
        cases = markdown.count(len(set(map(case_id, run.rows))), "case")
        facts.append(f"{cases}, {markdown.count(len(run.rows), 'row')}: {tally}")
    own = grouped(under_test(run.rows), lambda row: row["impl"])
    if unused := [impl for impl, rows in own.items() if all(row["status"] == "unsupported" for row in rows)]:
        facts.append(f"never ran: {_first_few(unused)}")
    return {
        "outcome": found.headline,
        "failed": found.failed,
        "rejected": bool(found.rejections),
        "facts": "; ".join(facts) or "No rows and no checks",
        "devices": ", ".join(distinct(map(device_label, _sources(run)))),
        "cautions": _cautions(run, found),
        "percent_note": f"{PERCENT_NOTE} {LIMIT_NOTE}"
        if any(x["products"] for x in run.rows)
        else PERCENT_NOTE,
        "failed_rows": tables.problems(found.failed_rows),
        "failure_texts": [
            *(f"Notebook {name}: {error}" for name, error in stopped.items()),
            *(verdict.get("text", "") for verdict in found.failed_checks),
            *found.idle,
        ],
        "rejection_texts": [
            verdict.get("text", "")
            for verdict in (*found.rejections, *found.intended)
            if verdict not in found.failed_checks
        ],
    }


def _status(row: Row) -> str:
    """Beside "Passed", a bare "1 wrong" would alarm."""
    is_excused = row["status"] in ("wrong", "error", "inconclusive") and not is_failure(row)
    return f"{row['status']} (by a peer)" if is_excused else str(row["status"])


def _first_few(names: Iterable[str], most: int = 5) -> str:
    names = distinct(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _sources(run: Run) -> list[dict[str, Any]]:
    records = [*run.rows, *run.verdicts] or [run.meta]
    return [{"backend": record.get("backend"), "device": record.get("device") or ""} for record in records]


def _cautions(run: Run, found: Standing) -> list[str]:
    cautions = []
    backends = {source["backend"] for source in _sources(run)}
    if "host" in backends:
        which = 'Rows marked "host"' if "cuda" in backends else "These kernels"
        cautions.append(
            f"{which} ran on the host back end, on the CPU. That tests their results; "
            "their times say nothing about a GPU."
        )
    if found.interrupted:
        cautions.append("This run was interrupted. It holds the rows finished until then.")
    elif not found.finished:
        cautions.append("This run was cut short, or is still going. It holds the rows finished so far.")
    for cause, number in found.unverified.items():
        cautions.append(
            f"results.csv has {markdown.count(number, 'unverified row')} ({cause}): "
            "statuses and times may not be those that were measured."
        )
    if found.missing_rows:
        cautions.append(
            f"results.csv lacks {markdown.count(found.missing_rows, 'row')} of this run: "
            "it was filtered, edited or cut short. Whatever failed there is not shown."
        )
    if warnings := [row["warning"] for row in run.rows if row["warning"]]:
        rows = markdown.count(len(warnings), "row")
        cautions.append(
            f"The times of {rows} may be off: {_first_few((each.rstrip('.') for each in warnings), 3)}."
        )
    if unrated := [row for row in run.rows if row["unrated"]]:
        first = unrated[0]
        cautions.append(
            f"No share of the limit is given for {markdown.count(len(unrated), 'row')}, "
            f"such as {first['impl']} on {case_label(first)}. {first['unrated']}"
        )
    return cautions


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("labkit.report"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "md": markdown.escape,
        "fenced": markdown.fenced,
        "count": markdown.count,
        "markdown_to_html": lambda text: Markup(markdown.to_html(text)),
        "data_url": lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}",
    }
    environment.globals |= {
        "tables": tables,
        "loss_floor": f"{PAIRED_FLOOR:.1%}",
        "max_rows": MAX_ROWS,
        "profiles": lambda section: Run([x | {"impl": x["bare_impl"]} for x in section.rows], {}).profiles,
    }
    return environment

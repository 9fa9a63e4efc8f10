"""The templates, and what every one of them says first about a run."""

import base64
from collections import Counter
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from labkit.report import tables
from labkit.report.sections import distinct
from labkit.runs.results import Run
from labkit.runs.rows import case_id, device_label, is_failed_check, is_failure, is_timed
from labkit.text import markdown

PERCENT_NOTE = (
    '"% of copy" is the bytes that a case must read and write, over its time, against a large copy timed in '
    "the same run. Small cases fall far short of it, and one that mostly reads or mostly writes can pass 100."
)


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def overview(run: Run) -> dict[str, Any]:
    """The outcome, the cautions and the failures."""
    rejected = [verdict for verdict in run.verdicts if not verdict["ok"]]
    failed_notebooks = run.meta.get("failed_notebooks", {})
    facts = [f"{markdown.count(len(failed_notebooks), 'notebook')} stopped early"] if failed_notebooks else []
    if run.verdicts:
        checks = markdown.count(len(run.verdicts), "check")
        facts.append(f"{len(run.verdicts) - len(rejected)} of {checks} passed")
    if run.rows:
        statuses = Counter(row["status"] for row in run.rows)
        tally = ", ".join(f"{number:,} {status}" for status, number in statuses.items())
        cases = markdown.count(len(set(map(case_id, run.rows))), "case")
        facts.append(f"{cases}, {markdown.count(len(run.rows), 'row')}: {tally}")
    return {
        "outcome": _outcome(run),
        "facts": "; ".join(facts) or "No rows and no checks",
        "devices": ", ".join(distinct(map(device_label, _sources(run)))),
        "cautions": _cautions(run),
        "failed_rows": tables.problems(filter(is_failure, run.rows)),
        "failure_texts": [
            *(f"Notebook {name}: {error}" for name, error in failed_notebooks.items()),
            *(verdict.get("text", "") for verdict in rejected if is_failed_check(verdict)),
        ],
        "rejection_texts": [verdict.get("text", "") for verdict in rejected if not is_failed_check(verdict)],
    }


def _outcome(run: Run) -> str:
    if not run.ok:
        return "Failed"
    if not run.finished:
        return "Unfinished"
    return "Passed" if run.verdicts or any(map(is_timed, run.rows)) else "Nothing measured"


def _sources(run: Run) -> list[dict[str, Any]]:
    records = [*run.rows, *run.verdicts] or [run.meta]
    return [{"backend": record.get("backend"), "device": record.get("device") or ""} for record in records]


def _cautions(run: Run) -> list[str]:
    cautions = []
    backends = {source["backend"] for source in _sources(run)}
    if "host" in backends:
        subject = 'Rows marked "host"' if "cuda" in backends else "These kernels"
        cautions.append(
            f"{subject} ran on the host back end, on the CPU. That tests their results; "
            "their times say nothing about a GPU."
        )
    if any(not verdict["ok"] and not is_failed_check(verdict) for verdict in run.verdicts):
        cautions.append(
            "The checker rejected kernels written in a notebook; see Checks. That alone does not fail the "
            "run, since a notebook may show a wrong kernel on purpose, as the tour and the studies do."
        )
    if not run.finished:
        cautions.append("This run was cut short, or is still going. It holds the rows finished so far.")
    if warnings := [row["warning"] for row in run.rows if row["warning"]]:
        rows = markdown.count(len(warnings), "row")
        cautions.append(f"The GPU was throttled or busy during the timing of {rows}, such as: {warnings[0]}.")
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
    environment.globals |= {"tables": tables, "percent_note": PERCENT_NOTE}
    return environment

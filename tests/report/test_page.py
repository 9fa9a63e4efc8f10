import base64
import json
import re

import pytest
from bs4 import BeautifulSoup

from labkit.report.page import write_report
from labkit.runs.results import Run
from labkit.text.markdown import to_html
from tests.made_up_runs import AWKWARD_NAMES, HOST, row, run_of, size_sweep, verdict


def pages(run, folder, notebooks=()):
    """index.html, and summary.md as it renders."""
    write_report(run, folder, notebooks)
    index, summary = ((folder / name).read_text(encoding="utf-8") for name in ("index.html", "summary.md"))
    return BeautifulSoup(index, "html.parser"), BeautifulSoup(to_html(summary), "html.parser")


def table_rows(page):
    return [[cell.text for cell in line.select("td")] for line in page.select("tr")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def report(folder):
    times = {
        "won": {"labkit": 10.0, "cupy": 80.0, "torch": 10.0},
        "lost": {"labkit": 40.0, "cupy": 20.0, "torch": 160.0},
    }
    suite = [
        row(impl, t, case=name, name=name, suite="models")
        for name in times
        for impl, t in times[name].items()
    ]
    crashed = row(op="abs", status="crashed", detail="illegal address")
    verdicts = [
        verdict(),
        verdict(False, text="add is off at [3]"),
        verdict(False, impl="naive", notebook="study", tolerated=True),
    ]
    run = run_of(
        *size_sweep(), crashed, *suite, verdicts=verdicts, failed_notebooks={"tour": "Cell 3 raised"}
    )
    return pages(run, folder)


def test_failures_and_verdicts_come_first(report):
    for page in report:
        headings = [heading.contents[0].strip() for heading in page.select("h2")]
        assert headings == ["Failures", "Sweeps", "Checks", "add, abs", "models", "Provenance"]
        assert page.select_one("strong").text == "Failed."
        assert [block.text.strip() for block in page.select("pre")][:2] == [
            "Notebook tour: Cell 3 raised",
            "add is off at [3]",
        ]
        assert ["abs float32 1000", "labkit", "crashed", "illegal address"] in table_rows(page)
        assert ["commit", "abc1234"] in table_rows(page)


def test_a_suite_has_its_means_worst_cases_and_losses(report):
    for page in report:
        rows = table_rows(page)
        assert ["labkit", "2", "50.0", "100", "25.0", "lost", "0"] in rows
        assert ["labkit", "cupy", "2.00×", "0.50×", "lost"] in rows
        assert ["labkit", "torch", "2.00×", "1.00×", "won"] in rows
        assert ["lost", "100.0%", "cupy", "labkit", "dense", "40.0", "20.0"] in rows
    assert ["won", "100", "12.5", "100", "won"] in table_rows(report[1])


def test_the_page_needs_no_other_file_and_the_summary_finds_its_plots(report, folder):
    index, summary = report
    addresses = [tag.get("src") or tag["href"] for tag in index.select("[src], [href]")]
    assert all(address.startswith(("data:image/png", "#")) for address in addresses)
    assert all(index.find(id=address[1:]) for address in addresses if address.startswith("#"))
    embedded = [base64.b64decode(image["src"].partition(",")[2]) for image in index.select("img")]
    assert len(embedded) == 5
    assert embedded == [(folder / image["src"]).read_bytes() for image in summary.select("img")]


def test_a_notebooks_copy_of_a_plot_is_not_shown_twice(tmp_path):
    run = run_of(row("naive", 20.0), row("tuned", 10.0))
    png = base64.b64encode(run.plot("steps")._repr_png_()).decode()
    cell = {"cell_type": "code", "metadata": {"tags": ["report"]}, "outputs": [{"data": {"image/png": png}}]}
    (notebook := tmp_path / "study.ipynb").write_text(json.dumps({"cells": [cell]}))
    index, _ = pages(run, tmp_path, [notebook])
    assert [image["src"] for image in index.select("img")].count(f"data:image/png;base64,{png}") == 1


def test_a_study_is_told_in_one_place_and_says_nothing_twice(tmp_path):
    rows = [row("naive", 20.0, notebook="study"), row("tuned", notebook="study")]
    later = row(notebook="later", samples_us=[1.0] * 9)
    cell = {"cell_type": "markdown", "metadata": {"tags": ["report"]}, "source": "So it is faster."}
    (notebook := tmp_path / "study.ipynb").write_text(json.dumps({"cells": [cell]}))
    for page in pages(run_of(*rows, later, timing={"rounds": 9}), tmp_path, [notebook]):
        headings = [heading.contents[0].strip() for heading in page.select("h2")]
        assert headings == ["Sweeps", "study: add", "From study.ipynb", "later: add", "Provenance"]
        assert ["tuned", "ok", "0", "10.0", "1,000", "100", "8.00"] in table_rows(page)
        assert ["tuned", "naive", "2.00×"] in table_rows(page)
        assert ["timing", "rounds 9 or 24"] in table_rows(page)


def test_the_hosts_losses_are_not_listed(tmp_path):
    for page in pages(run_of(row("labkit", 20.0, **HOST), row("numpy", **HOST)), tmp_path):
        assert ["labkit", "numpy", "0.50×"] in table_rows(page)
        assert "Losses" not in page.text


def test_a_users_text_stays_text(tmp_path):
    rows = [row(name, status="error", detail=name, suite="../<b>x") for name in AWKWARD_NAMES]
    run = run_of(*rows, verdicts=[verdict(False, text="```\n<b>x")], command="<b>x")
    for page in pages(run, tmp_path):
        assert not page.select("b")
        assert page.select_one("pre").text.strip() == "```\n<b>x"
        for name in AWKWARD_NAMES:
            assert ["add float32 1000", name, "error", name] in table_rows(page)
    assert not re.search(r"(?<!\\)\$", (tmp_path / "summary.md").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (run_of(verdicts=[verdict(**HOST)]), ["Passed.", "host (Some CPU)", "nothing about a GPU"]),
        (run_of(verdicts=[verdict()], unfinished=True), ["Unfinished.", "cut short"]),
        (
            run_of(row(status="unsupported", warning="throttled: power")),
            ["Failed.", "never ran: labkit", "throttled: power"],
        ),
        (
            run_of(verdicts=[verdict(False, impl="naive", notebook="study", tolerated=True)]),
            ["1 check did not pass.", "rejected: naive as add; 0 of 1 check passed"],
        ),
        (
            run_of(verdicts=[verdict(False, impl="naive", notebook="study", expected=False)]),
            ["Failed.", "rejected: naive as add"],
        ),
        (run_of(row(status="unsupported"), interrupted=True), ["Interrupted."]),
        (
            run_of(verdicts=[verdict(), verdict(False, expected=True)]),
            ["Passed.", "1 of 1 check passed; 1 deliberate mistake caught"],
        ),
        (
            run_of(verdicts=[verdict()], pending_notebooks=["tour"]),
            ["Unfinished.", "not run to the end: tour"],
        ),
        (Run([], {}), ["Nothing measured."]),
    ],
)
def test_the_top_says_what_kind_of_run_it_was(run, words, tmp_path):
    for page in pages(run, tmp_path):
        top = " ".join(page.select_one("h2").find_all_previous(string=True))
        assert [word for word in words if word not in top] == []


def test_notebooks_give_their_tagged_outputs(tmp_path):
    def cell(tags, data):
        return {"cell_type": "code", "metadata": {"tags": tags}, "outputs": [{"data": data}]}

    cells = [
        cell([], {"text/markdown": "private"}),
        cell(["report"], {"text/markdown": ["*shown* ", "<script>alert(1)</script>"]}),
        cell(["report"], {"image/png": base64.b64encode(b"picture").decode() + "\n"}),
    ]
    (tmp_path / "study.ipynb").write_text(json.dumps({"cells": cells}))
    (tmp_path / "killed.ipynb").write_text('{"cells": [')
    index, summary = pages(run_of(), tmp_path, [tmp_path / "study.ipynb", tmp_path / "killed.ipynb"])
    assert index.select_one(".prose em").text == "shown"
    assert not index.select(".prose script")
    assert "private" not in index.text
    assert "killed.ipynb could not be read" in index.text
    assert (tmp_path / summary.select_one("img")["src"]).read_bytes() == b"picture"

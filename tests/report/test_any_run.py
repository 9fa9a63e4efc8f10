"""`run.report` and `labkit report`."""

import base64
import json
import shutil
from pathlib import Path

import pytest

import labkit as lk
from labkit.cli import main
from labkit.report.page import write_report
from tests.made_up_runs import row, run_of, size_sweep

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_run_from_a_notebook_becomes_a_report(tmp_path):
    run, folder = run_of(*size_sweep()), tmp_path / "new" / "folder"
    assert run.report(str(folder)) == run.report(run.save(folder)) == folder / "index.html"
    assert "3 cases, 6 rows" in (folder / "summary.md").read_text()
    assert list(folder.glob("plots/*.png"))


def test_it_replaces_nothing_but_a_report_of_its_own(tmp_path):
    run_of(row("other")).save(tmp_path / "run")
    with pytest.raises(FileExistsError, match="another run"):
        run_of(row()).report(tmp_path / "run")
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(FileExistsError, match="not a labkit report"):
        run_of(row()).report(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index.html", "run"]


@pytest.mark.parametrize("given", ["run", "run/results.csv"])
def test_the_command_reports_on_the_first_format(tmp_path, capsys, given):
    folder = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    assert main(["report", str(tmp_path / given)]) == 0
    assert capsys.readouterr().out.strip() == str(folder / "index.html")
    assert main(["report", str(folder), "-o", str(tmp_path / "pages")]) == 0
    assert (tmp_path / "pages/summary.md").read_text() == (folder / "summary.md").read_text()
    assert lk.load(folder).rows == lk.load(FIXTURES / "run-v1").rows


def test_a_run_that_is_copied_without_its_notebooks_keeps_their_cells(tmp_path):
    picture = {"data": {"image/png": base64.b64encode(b"picture").decode()}}
    cells = [
        {"cell_type": "markdown", "metadata": {"tags": ["report"]}, "source": "## Why\n\nIt reads once."},
        {"cell_type": "code", "metadata": {"tags": ["report"]}, "outputs": [picture]},
    ]
    notebook, folder, run = tmp_path / "my study.ipynb", tmp_path / "run", run_of(row())
    notebook.write_text(json.dumps({"cells": cells}))
    write_report(run, run.save(folder), [notebook])
    before = (folder / "summary.md").read_text()
    assert main(["report", str(folder)]) == main(["report", str(folder), "-o", str(tmp_path / "new")]) == 0
    for each in (folder, tmp_path / "new"):
        assert (each / "summary.md").read_text() == before
        assert (each / "plots/my-study-figure.png").read_bytes() == b"picture"
        assert "It reads once." in (each / "index.html").read_text()


def test_the_command_names_a_folder_without_a_run(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "holds no run" in capsys.readouterr().err

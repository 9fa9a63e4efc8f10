"""Carriage returns in the text of a row."""

import csv

import pytest

import labkit as lk
from labkit.runs import results_csv
from tests.made_up_runs import row, run_of


@pytest.mark.parametrize("unquoted", [False, True], ids=["now", "as first released"])
@pytest.mark.parametrize("text", ["a\r=1+1", "\r=1+1", "a \r\n=1+1", "a,\r\r=1+1"])
def test_a_carriage_return_stays_in_its_cell(tmp_path, monkeypatch, text, unquoted):
    if unquoted:
        monkeypatch.setattr(results_csv, "to_cell", lambda cell: f"'{cell}" if cell[:1] == "\r" else cell)
    run_of(row(text, case=text, samples_us=[1.0, 2.0, 3.0]), row(status="error", detail=text)).save(tmp_path)
    named, failed = lk.load(tmp_path).rows
    assert (named["impl"], named["samples_us"]) == (text, [1, 2, 3])
    assert (failed["status"], failed["detail"].split()) == ("error", text.split())
    if not unquoted:
        with (tmp_path / "results.csv").open(newline="") as file:
            records = list(csv.reader(file))
        assert len(records) == 3
        assert not any(cell.lstrip().startswith("=") for record in records for cell in record)

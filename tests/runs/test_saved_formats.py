"""Runs as released versions saved them. They are never rewritten, and every release must open them."""

from pathlib import Path

import labkit as lk
from labkit.report.page import write_report

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_format_1_opens_whole(tmp_path):
    run = lk.load(FIXTURES / "run-v1")
    rows = {(row["name"], row["impl"]): row for row in run.rows}
    assert len(rows) == 15
    assert (run.meta["device"], run.meta["versions"]["torch"]) == ("NVIDIA H100 80GB HBM3", "2.11.0")
    assert [verdict["ok"] for verdict in run.verdicts] == [False, True]

    divide = rows["bcast.divide.rgb.f32", "jax"]
    assert (divide["status"], divide["max_ulp"], divide["peer"]) == ("inexact", 1, True)
    assert (divide["shape"], divide["bytes"]) == ("512x224x224x3; 3", 616_562_700)
    assert (divide["time_us"], divide["samples_us"][0]) == (204.19414285705835, 203.7223571430705)
    assert (rows["gelu", "cupy.fuse"]["status"], rows["gelu", "cupy.fuse"]["time_us"]) == (
        "unsupported",
        None,
    )

    assert lk.compare(run, "one pass", "2 lanes").df.query("verdict == 'faster'").speedup.round(
        2
    ).tolist() == [1.88]
    write_report(run, tmp_path)
    assert "bcast.divide.rgb.f32" in (tmp_path / "summary.md").read_text()

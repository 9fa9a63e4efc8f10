"""The judge: which files it pairs, what a fault costs, and what its table says."""

import csv
import sys
import threading
import time

import pytest

import labkit as lk
from labkit.batch.kernelbench.judge import _Gpu, judge
from labkit.batch.kernelbench.pairs import Submission, pairs_of
from labkit.batch.kernelbench.table import Judged, Ruling


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a_solutions_problem_lies_beside_it(tmp_path):
    touch(tmp_path, "a/problem.py", "a/10.py", "a/2.py", "a/.ipynb_checkpoints/2.py", "b/alone.py")
    found = [(x.name, x.problem) for x in pairs_of(tmp_path, None)]
    problem = tmp_path / "a/problem.py"
    assert found == [("a/2.py", problem), ("a/10.py", problem), ("b/alone.py", None)]
    assert pairs_of(tmp_path / "b/alone.py", problem) == [
        Submission("alone.py", problem, tmp_path / "b/alone.py")
    ]


@pytest.mark.parametrize("checkout", ["kb", "kb/KernelBench", "kb/KernelBench/level1"])
def test_a_run_of_kernelbench_is_paired_by_level_and_number(tmp_path, checkout):
    touch(tmp_path / "kb/KernelBench", "level1/1_A.py", "level1/12_B.py", "level2/12_C.py")
    touch(tmp_path / "run", *(f"level_1_problem_{n}_sample_0_kernel.py" for n in (12, 13)))
    first, second = pairs_of(tmp_path / "run", tmp_path / checkout)
    assert (first.problem.name, second.problem) == ("12_B.py", None)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"solutions": "nowhere"}, "nowhere"),
        ({"problems": "."}, "solutions"),
        ({"jobs": 0}, "jobs"),
        ({"timeout": "soon"}, "timeout"),
        ({"peers": "jax"}, "jax"),
    ],
)
def test_bad_arguments(arguments, named):
    with pytest.raises((ValueError, FileNotFoundError), match=named):
        judge(**arguments, backend="host")


def test_the_timing_has_the_gpu_to_itself():
    gpu, inside, seen = _Gpu(4), [], []

    def stage(share):
        with gpu.taking(share):
            inside.append(share)
            time.sleep(0.02)
            seen.append(list(inside))
            inside.remove(share)

    threads = [threading.Thread(target=stage, args=[share]) for share in (0, 0, 1, 0, 0.6, 1, 0.6, 0)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert all(each == [1] for each in seen if 1 in each)
    assert all(each.count(0.6) < 2 for each in seen)
    assert max(map(len, seen)) > 1


def timed(name, samples, status="ok"):
    def row(impl, samples, status):
        times = {"samples_us": samples, "time_us": samples[0], "precision": ""}
        return {"impl": impl, "peer": impl == "torch", "status": status, "detail": "", "warning": "", **times}

    found = Ruling(Submission(name, None, None), "right")
    found.timed([row("ModelNew", samples, status), row("torch", [10] * 24, "ok")])
    return found


def test_only_a_right_solution_that_is_surely_faster_counts():
    rows = [timed("a", [5] * 24), timed("b", [9.95] * 24), timed("c", [5] * 24, "wrong")]
    rows.append(Ruling(Submission("d", None, None), "inconclusive"))
    assert [row.is_faster("torch") for row in rows] == [True, False, False, False]
    assert (rows[2].verdict, rows[2].at_own_shapes, rows[2].speedups) == ("wrong", False, {})
    text = repr(Judged(rows, "cuda", ["torch"]))
    assert "2 of 4" in text
    assert "1 of 4" in text


@pytest.mark.parametrize(
    ("status", "verdict"),
    [("ok", "right"), ("inconclusive", "inconclusive"), ("out_of_memory", "inconclusive")],
)
def test_none_is_right_whose_own_shapes_were_not_judged(status, verdict):
    assert timed("a", [5] * 24, status).concluded().verdict == verdict


def test_a_failed_check_is_recorded_as_it_is():
    found = Ruling(Submission("a.py", None, None))
    cases = [lk.Case("float32[8]", values="signed"), lk.Case("float32[9]", values="signed")]
    found.checked(lk.check(lk.abs, lambda x: x.copy(), cases=cases, backend="host"))
    record = found.record("host")
    assert (found.verdict, record["ok"], record["failed"], record["impl"]) == ("wrong", False, 2, "a.py")
    assert "a.py" in record["text"].splitlines()[0]


def test_a_solution_that_was_never_checked_is_named():
    assert "a.py" in Ruling(Submission("a.py", None, None)).ended("error", "no build").record("host")["text"]


def test_a_cause_keeps_the_kinds_of_rows():
    op = lk.declare("top", reference=lambda x: x.max(-1), inputs="x[n, d]", outputs="y[n]")
    cases = [lk.Case("float32[67x5]", values=values) for values in ("masked along n", "near one")]
    found = Ruling(Submission("a.py", None, None))
    found.checked(lk.check(op, lambda x: x.max(-1, initial=-1e4), cases=cases, backend="host"))
    assert "masked" in found.cause
    assert "values=" not in found.cause


def test_a_solutions_text_stays_text(tmp_path):
    text = "=1+1 <script> | *a*\nnoise\nx.cu(3): error: no such name\n" + "more\n" * 100
    judged = Judged([Ruling(Submission("<b>.py", None, None)).ended("error", text)], "host", [])
    assert judged.rows[0].cause == "=1+1 <script> | *a* error: no such name"
    assert not any(
        tag in judged._repr_html_() + judged.to_markdown().replace("\\<", "") for tag in ("<script", "<b>")
    )
    judged.save(tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert not row["cause"].startswith("=")


@pytest.mark.slow
def test_a_fault_costs_its_own_row(pair, module_file):
    pytest.importorskip("torch")
    problem, _ = pair("x.flip(0)", "torch.rand(n)", "n = 4096")
    module_file(
        "a folder/build.py", "ModelNew", "x", rest="print('a.cu(1): error: lost'); raise OSError('build')"
    )
    module_file("a folder/exits.py", "ModelNew", "sys.exit(0)")
    judged = judge(problem.parent, backend="host", jobs=2)
    assert [row.verdict for row in judged.rows] == ["error", "crashed", "right"]
    assert "error: lost" in judged.rows[0].cause
    assert [list(row.speedups) for row in judged.rows] == [[], [], ["torch"]]
    assert not any(str(problem.parent) in str(getattr(x, "__file__", "")) for x in list(sys.modules.values()))


@pytest.mark.slow
def test_a_hang_meets_the_time_limit(pair):
    pytest.importorskip("torch")
    problem, solution = pair("x.flip(0)", "torch.rand(n)", "n = 4096", new="time.sleep(1000)")
    (row,) = judge(solution, problem, backend="host", timeout=4).rows
    assert row.verdict == "timeout"


@pytest.mark.gpu
@pytest.mark.slow
def test_an_illegal_address_leaves_the_own_shapes_to_be_judged(pair, cuda):
    pytest.importorskip("torch")
    new = "x.flip(0) if len(x) == 4000 else x[torch.full_like(x, 1 << 30, dtype=torch.long)]"
    problem, solution = pair("x.flip(0)", "torch.rand(n)", "n = 4000", new=new)
    (row,) = judge(solution, problem, backend="cuda").rows
    assert (row.verdict, row.at_own_shapes) == ("wrong", True)

"""The suite of layers, and the training step in which labkit's kernels stand for some."""

import os
import pickle
import subprocess
import sys
from math import prod
from pathlib import Path

import pytest

import labkit as lk
from labkit.cases.calls import as_op
from labkit.frameworks import is_installed
from labkit.harness.pickling import dumps
from labkit.impls.peers import peer_for
from labkit.reference.oracle import Oracle
from labkit.reference.sampling import find_repetition
from labkit.runs.rows import is_timed

needs_torch = pytest.mark.skipif(not is_installed("torch"), reason="needs PyTorch")


def by_name(**more):
    return {case.name: case for case in lk.suite("layers", **more)}


def test_without_pytorch_the_suite_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="PyTorch"):
        lk.suite("layers")


def test_a_misspelt_layer_is_refused():
    with pytest.raises(ValueError, match="rope_pairs"):
        lk.sweep("layer.rope_pair")


@needs_torch
def test_the_cases_have_a_models_sizes_and_name_their_ops():
    cases = by_name()
    assert len(cases) == 18
    assert cases["norm_and_rope"].layouts[0].strides == (4096 * 48 * 128, 48 * 128, 128, 1)
    assert cases["grad.silu_and_mul"].text == "bfloat16[4096x14336]; bfloat16[4096x28672]"
    assert as_op(cases["grad.norm_and_rope"].op).wrt == ("x", "weight")


@needs_torch
def test_a_peer_keeps_what_it_overwrites_in_a_worker():
    assert pickle.loads(dumps(peer_for("liger", as_op("layer.rope_pairs")))).overwrites == ("x",)


@needs_torch
@pytest.mark.slow
def test_each_layer_is_checked_and_timed_beside_pytorch(backend, tmp_path):
    cases = by_name(largest=2**16)
    assert all(prod(x.shape) <= 2**16 for case in cases.values() for x in case.arrays)
    lk.sweep(cases=cases.values(), peers="torch, numpy", backend=backend.name, rounds=1).save(
        tmp_path / "run"
    )

    rows = lk.load(tmp_path / "run").df.set_index("name")
    statuses = {impl: list(own["status"]) for impl, own in rows.groupby("impl")}
    assert statuses.pop("labkit") == statuses.pop("torch") == ["ok"] * 18
    assert list(statuses.values()) == [["unsupported"] * 18]
    moved = rows.query("impl == 'labkit'")["bytes"]
    assert moved["to_fp8.blocks"] == 256 * 256 * (2 + 1) + 2 * 2 * 4
    cotangent, _, cos, sin = (x.nbytes for x in cases["grad.rope_halves"].arrays)
    assert moved["grad.rope_halves"] == 2 * cotangent + cos + sin  # its gradient does not depend on x


@needs_torch
@pytest.mark.slow
@pytest.mark.parametrize("name", ["to_fp8.blocks", "from_fp8.blocks"])
def test_the_reference_of_a_large_matrix_runs_on_a_few_rows_of_blocks(name):
    case = by_name()[name]
    found = find_repetition(Oracle(as_op(case.op), case))
    assert (found.rows, found.sample.case.arrays[0].shape) == (224, (1024, 7168))
    assert found.shapes[-1] == ((224, 56) if name == "to_fp8.blocks" else (28672, 7168))


@pytest.mark.gpu
@pytest.mark.skipif(not is_installed("liger"), reason="needs Liger")
def test_liger_is_timed_on_the_layers_that_it_has():
    run = lk.sweep(cases=lk.suite("layers", largest=2**18), peers="liger", rounds=1)
    rows = [row for row in run.rows if row["impl"] == "liger"]
    has = {row["name"] for row in rows if is_timed(row)}
    assert has == {"silu_and_mul", "grad.silu_and_mul", "rope_pairs", "group_norm_silu"}
    assert {row["status"] for row in rows if row["name"] not in has} == {"unsupported"}


@needs_torch
@pytest.mark.slow
def test_a_llamas_step_is_right_with_labkits_layers_and_wrong_with_a_planted_fault(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import llama
    import torch

    model, batch = llama.make(llama.SMALL, torch.bfloat16, "cpu")
    ops = llama.declare(model, batch)

    def verdicts():
        layers = {"eager": llama.PLAIN, "labkit": llama.swapped(ops)}
        steps = {name: lambda own=own: llama.step(model, batch, own) for name, own in layers.items()}
        return llama.check_layers(model, batch, ops, 5), llama.check_errors(model, batch, steps)

    assert verdicts() == (True, True)
    own = llama.swapped(ops)
    monkeypatch.setattr(llama, "swapped", lambda _: {**own, "rms_norm": llama.PLANTED["rms_norm"]})
    assert verdicts() == (False, False)
    # So it is their faults that fail the planted layers, and not that they are PyTorch's.
    monkeypatch.setattr(llama, "swapped", lambda _: llama.PLAIN)
    assert verdicts() == (True, True)


@pytest.mark.slow
def test_without_pytorch_the_scoreboards_report_says_what_it_skipped(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    root = Path(lk.__file__).parents[1]
    command = "run scoreboard -p suites gradients,layers -p rounds 1 -p largest 64 -p backend host -o run"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, root]))}
    subprocess.run(
        [sys.executable, "-m", "labkit", *command.split()], cwd=tmp_path, env=environment, check=True
    )

    assert set(lk.load(tmp_path / "run").df["suite"]) == {"gradients"}
    assert "Skipped: the layers" in (tmp_path / "run" / "summary.md").read_text()

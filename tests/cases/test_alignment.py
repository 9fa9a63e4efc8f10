"""An impl that needs aligned arrays: what it gets, and what it is told if it does not say so."""

import numpy as np
import pytest

import labkit as lk
from labkit.checks.check import generate

OP = lk.declare("negate", inputs="x[n, d]", reference=np.negative)


def misaligned(x, nbytes):
    low, high = np.lib.array_utils.byte_bounds(x)
    pitch = max(x.strides) if high - low > x.nbytes else 0
    return x.size and (x.ctypes.data % nbytes or pitch % nbytes)


def check(impl):
    cases = [x for x in generate(OP, lk.impl(impl), "f32", None, 0)[0] if x.arrays[0].nbytes < 20_000]
    return lk.check(OP, impl, cases=cases, backend="host")


@pytest.mark.parametrize("nbytes", [8, 16, 32])
def test_no_array_is_less_aligned_and_offsets_and_gaps_are_still_tried(nbytes):
    def impl(x, out):
        assert not any(misaligned(each, nbytes) for each in (x, out))
        np.negative(x, out)

    verdict = check(lk.impl(impl, aligned=nbytes)).require()
    layouts = {each.case.arrays[0].layout for each in verdict.outcomes if each.passed}
    assert f"offset:{nbytes // 4}" in layouts
    assert any(layout.startswith("cropped") for layout in layouts)


@pytest.mark.parametrize("nbytes", [16, 32])
def test_a_failure_on_misaligned_cases_points_to_the_setting(nbytes):
    def impl(x, out):
        out[...] = 0 if misaligned(x, nbytes) else -x

    told = check(lk.impl(impl, dense=True, aligned=nbytes // 2 if nbytes > 16 else None))
    assert any(f"aligned={nbytes}" in hint for hint in told.hints)
    assert not any("aligned" in hint for hint in check(lambda x: x.copy()).hints)


def test_so_does_a_fault_that_ends_the_check(host, monkeypatch):
    faults = []

    def synchronize():
        if faults:
            raise lk.LaunchError("an illegal memory access")

    def impl(x, out):
        faults.extend([x] if x.size and x.ctypes.data % 16 else [])
        np.negative(x, out)

    monkeypatch.setattr(host, "synchronize", synchronize)
    verdict = check(impl)
    assert len(verdict.failures) == 1
    assert any("aligned=16" in hint for hint in verdict.hints)


def test_a_sweep_skips_a_misaligned_case():
    impl = lk.impl(np.negative, aligned=16)
    run = lk.sweep(OP, impl, shapes="4x8", layouts="dense, offset", backend="host", rounds=1)
    assert [row["status"] for row in run.rows] == ["ok", "unsupported"]


@pytest.mark.parametrize("aligned", [0, 12, 512, True, "16", 16.0])
def test_a_bad_alignment_is_refused(aligned):
    with pytest.raises(ValueError, match="power of two"):
        lk.impl(np.negative, aligned=aligned)

"""The adapters, wherever their libraries are installed."""

import numpy as np
import pytest

import labkit as lk


@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize("dtype", ["bf16", "f64"])
def test_a_peer_gets_views_and_its_results_come_back(backend, library, dtype):
    pytest.importorskip(library)
    layouts = "dense, offset, transposed, cropped, reversed"
    run = lk.sweep(
        lk.add, shapes="64x48", dtypes=dtype, layouts=layouts, peers=library, backend=backend.name, rounds=1
    )
    statuses = [row["status"] for row in run.rows if row["peer"]]
    assert statuses == ["ok"] * 4 + ["unsupported" if library == "torch" else "ok"]


def test_ops_read_and_write_tensors_in_place():
    torch = pytest.importorskip("torch")
    x = torch.tensor([1, 2], dtype=torch.bfloat16)
    lk.add(x, x, out=x)
    assert x.tolist() == [2, 4]
    with pytest.raises(TypeError, match="resolve_neg"):
        lk.abs(torch.tensor([1j]).conj().imag)


def test_a_jax_array_is_no_output():
    x = pytest.importorskip("jax.numpy").ones(2, "bfloat16")
    lk.assert_close(lk.add(x, x), [2, 2])
    with pytest.raises(TypeError, match="JAX array is immutable"):
        lk.add(np.ones(2), 1, out=x)

"""The adapters, wherever their libraries are installed."""

import gc

import numpy as np
import pytest

import labkit as lk
from labkit.dtypes import as_dtype
from labkit.frameworks import ADAPTERS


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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int64"])
def test_a_misaligned_array_is_a_tensor_with_a_storage_offset(cuda, dtype):
    pytest.importorskip("torch")
    whole = cuda.upload(np.arange(61).astype(as_dtype(dtype)))
    array = whole[1:].reshape(6, 10)[:, ::2].T
    tensor = ADAPTERS["torch"](lambda x: x).bind([array], {})()
    assert (tensor.data_ptr(), tensor.storage_offset()) == (array.data.ptr, 1)
    assert tensor.tolist() == np.arange(1, 61).reshape(6, 10)[:, ::2].T.tolist()


def test_torch_compile_does_not_copy_misaligned_inputs(cuda):
    torch = pytest.importorskip("torch")
    size = 1 << 20
    whole = cuda.xp.arange(size + 1, dtype="float32")
    for start in (0, 1):  # the first leaves code for aligned inputs in PyTorch's caches
        x = whole[start : start + size]
        call = ADAPTERS["torch.compile"](lambda x, y: x + y).bind([x, x.copy()], {})
        call()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = call()
        assert torch.cuda.max_memory_allocated() - before < 1.5 * x.nbytes
        assert result[:2].tolist() == [2 * start, 2 * start + 2]
        del result

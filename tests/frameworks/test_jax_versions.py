"""JAX keeps its switch for 64-bit types in one of two places."""

import pytest

import labkit as lk


def test_float64_stays_wide_where_the_switch_is_in_jax_experimental(monkeypatch):
    jax = pytest.importorskip("jax")
    experimental = pytest.importorskip("jax.experimental")
    if hasattr(jax, "enable_x64"):
        monkeypatch.setitem(vars(experimental), "enable_x64", jax.enable_x64)
        monkeypatch.delattr(jax, "enable_x64")
    impl = lk.impl(lambda x, y: x + y, arrays="jax")
    lk.check(lk.add, impl, cases=[lk.Case("f64[33]; f64[33]")], backend="host").require()
    assert not jax.config.jax_enable_x64

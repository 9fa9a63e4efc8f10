"""Multiply-shift division, at the sizes that no array on the host can reach."""

import pytest
from hypothesis import given, settings, strategies as st

from labkit.engine.headers import divisor_words


@pytest.mark.parametrize("bits", [32, 64])
@settings(derandomize=True, max_examples=300, deadline=None)
@given(data=st.data())
def test_the_quotient_is_exact_below_the_top_bit(bits, data):
    top = 2 ** (bits - 1) - 1
    near_a_power = st.builds(lambda k, off: max(1, 2**k + off), st.integers(0, bits - 2), st.integers(-1, 1))
    divisor = data.draw(st.integers(1, top) | near_a_power)
    _, magic, shift = divisor_words(divisor, bits)
    assert magic < 2**bits
    last_multiple = top // divisor * divisor
    for n in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, top):
        assert 2 * n * magic >> bits >> shift == n // divisor

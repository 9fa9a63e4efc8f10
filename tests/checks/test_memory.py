"""A check stays within its memory, whatever the reference allocates."""

import subprocess
import sys

import numpy as np
import pytest

from labkit.reference.memory import at_most

SCRIPT = """
import resource
import numpy as np
import labkit as lk

def banded(x):  # its largest steps involve no operand
    places = np.arange(len(x))
    return x * (np.abs(places[:, None] - places) < 3).sum(-1)

def many(x):  # each step fits, and all together do not
    apart = x[:, None] - x
    return sum([apart * i for i in range(2, 16)]).sum(-1)

def mine(x):
    if len(x) > 1100:
        raise lk.Unsupported("too long")
    return {name}(x.astype("f8")).astype(x.dtype)

resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
op = lk.declare("op", inputs="x[n]", reference={name})
lk.check(op, mine, dtypes="float32", backend="host").require()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def test_arrays_count_together_until_they_are_freed():
    with at_most(1 << 20):
        for _ in range(10):
            held = np.ones(400_000, "u1")
        more = np.zeros(400_000, "u1")
        with pytest.raises(MemoryError):
            held + more
    assert np.ones(1 << 21, "u1").all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["banded", "many"])
def test_a_check_takes_under_2_gib(name):
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(name=name)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 2 << 30

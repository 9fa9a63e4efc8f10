"""Warnings of a throttled or busy GPU, from a stand-in for NVML."""

import os
from types import SimpleNamespace

import pytest

from labkit.backends import nvml

ME, PARENT = os.getpid(), os.getppid()


@pytest.mark.parametrize(
    ("reasons", "pids", "warning"),
    [
        (0x1, [ME], ""),
        (0x0, [ME, PARENT], ""),
        (0x0, [-5], ""),
        (0x4 | 0x20 | 0x40, [ME], "throttled: power cap, heat"),
        (0x0, [ME, -5], "busy: other processes have this GPU open (1)"),
        (0x8, [-5, -6, -7], "throttled: hardware slowdown; busy: other processes have this GPU open (2)"),
    ],
)
def test_warning(monkeypatch, reasons, pids, warning):
    library = SimpleNamespace(
        nvmlDeviceGetHandleByPciBusId=str,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda gpu: reasons,
        nvmlDeviceGetComputeRunningProcesses=lambda gpu: [SimpleNamespace(pid=pid) for pid in pids],
    )
    monkeypatch.setattr(nvml, "_library", lambda: library)
    assert nvml.warning("0000:01:00.0") == warning

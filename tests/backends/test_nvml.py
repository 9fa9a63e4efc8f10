"""Warnings of a throttled or busy GPU, from a stand-in for NVML."""

from types import SimpleNamespace

import pytest

from labkit.backends.cuda import nvml


@pytest.mark.parametrize(
    ("reasons", "processes", "ancestors", "warning"),
    [
        (0x1, 1, 0, ""),
        (0x0, 2, 1, ""),
        (0x4 | 0x20 | 0x40, 1, 0, "throttled: power cap, heat"),
        (0x0, 2, 0, "busy: other processes have this GPU open (1)"),
        (0x8, 4, 1, "throttled: hardware slowdown; busy: other processes have this GPU open (2)"),
    ],
)
def test_warning(monkeypatch, reasons, processes, ancestors, warning):
    library = SimpleNamespace(
        nvmlDeviceGetHandleByPciBusId=str,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda gpu: reasons,
        nvmlDeviceGetComputeRunningProcesses=lambda gpu: [object()] * processes,
    )
    monkeypatch.setattr(nvml, "_library", lambda: library)
    monkeypatch.setattr(nvml, "_ancestors_on_a_gpu", lambda: ancestors)
    assert nvml.warning("0000:01:00.0") == warning

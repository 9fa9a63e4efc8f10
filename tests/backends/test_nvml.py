"""Warnings of a throttled or busy GPU, from a stand-in for NVML."""

from types import SimpleNamespace

import pytest

from labkit.backends import nvml


@pytest.mark.parametrize(
    ("reasons", "processes", "parent_is_one", "warning"),
    [
        (0x1, 1, False, ""),
        (0x0, 2, True, ""),
        (0x4 | 0x20 | 0x40, 1, False, "throttled: power cap, heat"),
        (0x0, 2, False, "busy: other processes have this GPU open (1)"),
        (0x8, 4, True, "throttled: hardware slowdown; busy: other processes have this GPU open (2)"),
    ],
)
def test_warning(monkeypatch, reasons, processes, parent_is_one, warning):
    library = SimpleNamespace(
        nvmlDeviceGetHandleByPciBusId=str,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda gpu: reasons,
        nvmlDeviceGetComputeRunningProcesses=lambda gpu: [object()] * processes,
    )
    monkeypatch.setattr(nvml, "_library", lambda: library)
    monkeypatch.setattr(nvml, "_parent_has_a_context", lambda: parent_is_one)
    assert nvml.warning("0000:01:00.0") == warning

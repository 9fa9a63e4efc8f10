"""Warnings of a throttled or busy GPU, from stand-ins for NVML and for /proc."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from labkit.backends.cuda import nvml

US, PARENT = os.getpid(), os.getppid()
BUSY = "busy: other processes have this GPU open ({})"
NEW, OLD = "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"


class Refusal(Exception):
    pass


def refuse(gpu):
    raise Refusal


@pytest.fixture
def library(monkeypatch, tmp_path):
    """An idle GPU. The parent process has a context on GPU 0."""
    parent = tmp_path / str(PARENT)
    parent.mkdir()
    for name, text in {"stat": "7 (a) b) S 0", "maps": "rw-s /dev/nvidia-uvm", "environ": "A=1\0"}.items():
        (parent / name).write_text(text)
    library = SimpleNamespace(
        NVMLError=Refusal,
        nvmlDeviceGetHandleByPciBusId=str,
        nvmlDeviceGetComputeRunningProcesses=lambda _: [],
    )
    monkeypatch.setattr(nvml, "_library", lambda: library)
    monkeypatch.setattr(nvml, "_PROC", tmp_path)
    return library


@pytest.mark.parametrize(
    ("functions", "warning"),
    [
        ({NEW: lambda _: 0x1}, ""),
        ({NEW: lambda _: 0x4 | 0x20 | 0x40}, "throttled: power cap, heat"),
        ({NEW: refuse, OLD: lambda _: 0x8}, "throttled: hardware slowdown"),
        ({OLD: lambda _: 0x4}, "throttled: power cap"),
        ({NEW: lambda _: 0x4, "nvmlDeviceGetComputeRunningProcesses": refuse}, "throttled: power cap"),
        ({"nvmlDeviceGetHandleByPciBusId": refuse}, ""),
    ],
    ids=["idle", "CUDA 14", "old driver", "old bindings", "MIG", "no handle"],
)
def test_throttling(library, functions, warning):
    vars(library).update(functions)
    assert nvml.warning("0000:01:00.0") == warning


@pytest.mark.parametrize(
    ("visible", "pids", "warning"),
    [
        ("0", [US, PARENT], ""),
        ("0", [US, -1], BUSY.format(1)),
        ("1", [US, -1], BUSY.format(1)),
        ("0", [US, PARENT, -1, -2], BUSY.format(2)),
        ("0,1", [-1, -2], ""),  # in a container, from here on
        ("0", [-1, -2, -3], BUSY.format(1)),
        ("1", [-1], ""),
        ("1", [-1, -2], BUSY.format(1)),
    ],
)
def test_strangers(library, monkeypatch, visible, pids, warning):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    library.nvmlDeviceGetComputeRunningProcesses = lambda _: [SimpleNamespace(pid=pid) for pid in pids]
    assert nvml.warning("0000:01:00.0") == warning


def test_without_nvml_nothing_is_known(monkeypatch):
    monkeypatch.setattr(nvml, "_library", lambda: None)
    assert nvml.warning("0000:01:00.0") == ""


def test_only_a_process_with_a_context_is_counted_as_on_the_gpu(cuda):
    """Or an ancestor that has only counted the GPUs would hide a stranger."""
    script = """
import os, cupy
from labkit.backends.cuda import nvml
cupy.cuda.runtime.getDeviceCount()
print(nvml._shares_our_gpu(os.getpid()))
cupy.cuda.runtime.deviceSynchronize()
print(nvml._shares_our_gpu(os.getpid()))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]

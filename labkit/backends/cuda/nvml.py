"""What NVML knows that makes a timing doubtful. Without NVML, nothing is known."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

# Idle clocks and a user's own clock settings are no throttling.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


@cache
def _library() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # not installed, or any of NVML's own errors
        return None
    return pynvml


def driver_version() -> str:
    return str(_library().nvmlSystemGetDriverVersion()) if _library() else ""


def _ancestors_on_a_gpu() -> int:
    """A worker's notebook and `labkit run` only wait for it. In a container, NVML's pids are not ours."""
    count, pid = 0, os.getppid()
    with suppress(OSError):
        while pid:
            count += "/dev/nvidia-uvm" in Path(f"/proc/{pid}/maps").read_text()
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return count


def warning(pci_bus_id: str) -> str:
    """Why timings taken on this GPU just now may be off, or ""."""
    nvml = _library()
    if not nvml:
        return ""
    try:
        gpu = nvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        users = len(nvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    except nvml.NVMLError:
        return ""
    causes = dict.fromkeys(cause for bit, cause in _THROTTLES.items() if reasons & bit)
    warnings = [f"throttled: {', '.join(causes)}"] if causes else []
    others = users - 1 - _ancestors_on_a_gpu()
    if others > 0:
        warnings.append(f"busy: other processes have this GPU open ({others})")
    return "; ".join(warnings)

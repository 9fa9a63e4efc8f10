"""What NVML knows that makes a timing doubtful. Without NVML, nothing is known."""

import os
from functools import cache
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


def warning(pci_bus_id: str) -> str:
    """Why timings taken on this GPU just now may be off, or ""."""
    nvml = _library()
    if not nvml:
        return ""
    try:
        gpu = nvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        users = [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
    except nvml.NVMLError:
        return ""
    causes = dict.fromkeys(cause for bit, cause in _THROTTLES.items() if reasons & bit)
    warnings = [f"throttled: {', '.join(causes)}"] if causes else []
    # A worker's parent is the notebook that waits for it. Inside a container, NVML's numbers are not ours.
    others = len(set(users) - {os.getpid(), os.getppid()}) if os.getpid() in users else len(users) - 1
    if others > 0:
        warnings.append(f"busy: other processes have this GPU open ({others})")
    return "; ".join(warnings)

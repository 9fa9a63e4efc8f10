"""What NVML knows that makes a timing doubtful. Without NVML, nothing is known."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

# Idle clocks and a user's own clock settings are no throttling.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_PROC = Path("/proc")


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
    gpu = _ask("nvmlDeviceGetHandleByPciBusId", pci_bus_id)
    if gpu is None:
        return ""
    reasons = _ask("nvmlDeviceGetCurrentClocksEventReasons", gpu)
    if reasons is None:  # its name in older drivers, which CUDA 14 drops
        reasons = _ask("nvmlDeviceGetCurrentClocksThrottleReasons", gpu) or 0
    causes = dict.fromkeys(cause for bit, cause in _THROTTLES.items() if reasons & bit)
    warnings = [f"throttled: {', '.join(causes)}"] if causes else []
    users = _ask("nvmlDeviceGetComputeRunningProcesses", gpu) or []  # under MIG, this takes privileges
    if (others := _count_other_users([user.pid for user in users])) > 0:
        warnings.append(f"busy: other processes have this GPU open ({others})")
    return "; ".join(warnings)


def _ask(function: str, subject: Any) -> Any:
    """None if there is no NVML, or it lacks the function, or refuses it."""
    nvml = _library()
    if hasattr(nvml, function):
        with suppress(nvml.NVMLError):
            return getattr(nvml, function)(subject)
    return None


def _count_other_users(pids: list[int]) -> int:
    """This process's ancestors do not count: a notebook only waits for its worker."""
    if os.getpid() in pids:
        return len(pids) - len({os.getpid(), *_ancestors()}.intersection(pids))
    # In a container NVML's pids are not ours, so they can only be counted.
    return len(pids) - 1 - sum(map(_shares_our_gpu, _ancestors()))


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            yield pid
            pid = int((_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _shares_our_gpu(pid: int) -> bool:
    """Whether it has a context, and the same default GPU as this process."""
    try:
        maps, environment = ((_PROC / f"{pid}/{name}").read_bytes() for name in ("maps", "environ"))
    except OSError:
        return False
    theirs = dict(entry.partition(b"=")[::2] for entry in environment.split(b"\0"))
    return b"/dev/nvidia-uvm" in maps and _default_gpu(theirs) == _default_gpu(os.environb)


def _default_gpu(environment: Mapping[bytes, bytes]) -> bytes:
    return environment.get(b"CUDA_VISIBLE_DEVICES", b"0").partition(b",")[0].strip()

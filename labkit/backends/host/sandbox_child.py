"""The sandbox's process, on the standard library alone. A line of JSON asks for a launch; one answers."""

import ctypes
import json
import mmap
import os
import resource
import signal
import sys
import threading
import time
from functools import cache, lru_cache
from typing import Any

_PRINTED_BYTES = 1 << 20  # a launch's printf output beyond this is dropped, as on a GPU

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_map = lru_cache(maxsize=1)(mmap.mmap)


def _launch(runtime_file: str, memory_file: int, request: dict[str, Any]) -> dict[str, Any]:
    try:
        runtime, kernel = _load_runtime(runtime_file), _load(request["library"])
    except OSError as error:
        return {"error": str(error)}
    start = _guard(_map(memory_file, request["memory_bytes"]), request["accessible"])
    values = [_value(argument, start) for argument in request["arguments"]]
    params = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    runtime.labkit_catch_faults(ctypes.c_double(request["timeout"]))
    runtime.labkit_flush_subnormals(request["flush_subnormals"])
    failure = runtime.labkit_launch(kernel, *request["geometry"], params, request["order"])
    _libc.fflush(None)
    if failure is None:
        return _race(runtime, start)
    fault_offset = runtime.labkit_fault_address() - start
    return {"failure": failure.decode(errors="replace"), "fault_offset": fault_offset}


def _race(runtime: ctypes.CDLL, memory: int) -> dict[str, Any]:
    if not (text := runtime.labkit_race()):
        return {}
    race = json.loads(text)
    if race["space"] == "global":
        race["offset"] -= memory
    return {"race": race}


def _guard(memory: mmap.mmap, accessible: list[tuple[int, int]]) -> int:
    """The shared memory's address. All of it faults but for the accessible ranges."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    guard = 0
    for first, end in [*accessible, (len(memory), len(memory))]:
        _libc.mprotect(start + guard, first - guard, 0)
        _libc.mprotect(start + first, end - first, mmap.PROT_READ | mmap.PROT_WRITE)
        guard = end
    return start


@cache
def _load_runtime(library: str) -> ctypes.CDLL:
    runtime = ctypes.CDLL(library)
    runtime.labkit_launch.restype = runtime.labkit_race.restype = ctypes.c_char_p
    runtime.labkit_fault_address.restype = ctypes.c_size_t
    return runtime


@cache
def _load(library: str) -> ctypes.c_void_p:
    return ctypes.cast(ctypes.CDLL(library).labkit_kernel, ctypes.c_void_p)


def _value(argument: str | int | None, memory: int) -> Any:
    """From a value's bytes in hex, an array's offset in the shared memory, or None for a null pointer."""
    if isinstance(argument, str):
        return ctypes.create_string_buffer(bytes.fromhex(argument))
    return ctypes.c_void_p(None if argument is None else memory + argument)


def _exit_with(parent: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGVTALRM})  # the time limit is for the kernel's thread
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(runtime: str, memory_file: str, parent: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # printf must not reach the replies
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (_PRINTED_BYTES, _PRINTED_BYTES))
    threading.Thread(target=_exit_with, args=(int(parent),), daemon=True).start()
    for line in sys.stdin:
        print(json.dumps(_launch(runtime, int(memory_file), json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

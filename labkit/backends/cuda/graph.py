"""Captures calls in a CUDA graph, and reads what they did from it. Importing it needs CuPy."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from cupy.cuda import driver

# CuPy cannot look into a graph, and cuda.bindings spells these functions differently in each release.
_driver = ctypes.CDLL("libcuda.so.1")
_KERNEL_NODE = 0
_EDGE_DATA_BYTES = 8

Nodes = frozenset[int]


class _KernelParams(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),
        ("arguments", c_void_p * 2),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


class Capture:
    """Raises if the calls cannot be captured, as when one synchronises."""

    def __init__(self, stream: Any, calls: Sequence[Callable[[], Any]]) -> None:
        self.results = []
        stream.begin_capture()
        try:
            ends = []
            for call in calls:
                self.results.append(call())
                handle, last_nodes = _progress(stream.ptr)
                ends.append(last_nodes)
            dependencies = _dependencies(handle)
            by_call = _nodes_by_call(ends, dependencies)
            # Whether each call adds work, all of which waits for the call before.
            self.is_serial = all(
                nodes and all(dependencies[node] & nodes or dependencies[node] >= before for node in nodes)
                for nodes, before in zip(by_call, [frozenset(), *ends], strict=False)
            )
            self.kernels = frozenset(filter(None, map(_kernel_of, by_call[0])))
        finally:
            self.graph = stream.end_capture()


def _progress(stream: int) -> tuple[c_void_p, Nodes]:
    """The graph so far, and the nodes that the stream's next one will wait for."""
    status, graph, nodes, count = c_int(), c_void_p(), POINTER(c_void_p)(), c_size_t()
    arguments = byref(status), None, byref(graph), byref(nodes), byref(count)
    _check(_driver.cuStreamGetCaptureInfo_v2(c_void_p(stream), *arguments))
    if not graph:
        raise RuntimeError("A call has ended the capture.")
    return graph, frozenset(nodes[: count.value] if count.value else ())


def _dependencies(graph: c_void_p) -> dict[int, set[int]]:
    def get_edges(sources: Any, targets: Any, data: Any) -> None:
        if hasattr(_driver, "cuGraphGetEdges_v2"):  # from CUDA 12.3, where the first refuses dependent launch
            _check(_driver.cuGraphGetEdges_v2(graph, sources, targets, data, byref(count)))
        else:
            _check(_driver.cuGraphGetEdges(graph, sources, targets, byref(count)))

    count = c_size_t()
    dependencies: dict[Any, set[Any]] = defaultdict(set)
    get_edges(None, None, None)
    if count.value:
        sources, targets = (c_void_p * count.value)(), (c_void_p * count.value)()
        get_edges(sources, targets, ctypes.create_string_buffer(_EDGE_DATA_BYTES * count.value))
        for source, target in zip(sources[:], targets[:], strict=True):
            dependencies[target].add(source)
    return dependencies


def _nodes_by_call(ends: Sequence[Nodes], dependencies: dict[int, set[int]]) -> list[set[int]]:
    """A node belongs to the first call after which the stream waits for it."""
    seen: set[int] = set()
    by_call = []
    for last_nodes in ends:
        own, pending = set(), set(last_nodes - seen)
        while pending:
            own.add(node := pending.pop())
            seen.add(node)
            pending |= dependencies[node] - seen
        by_call.append(own)
    return by_call


def _kernel_of(node: int) -> int | None:
    kind, params = c_int(), _KernelParams()
    _check(_driver.cuGraphNodeGetType(c_void_p(node), byref(kind)))
    if kind.value != _KERNEL_NODE:
        return None
    _check(_driver.cuGraphKernelNodeGetParams_v2(c_void_p(node), byref(params)))
    return params.function or params.kernel


def _check(status: int) -> None:
    if status:
        raise driver.CUDADriverError(status)

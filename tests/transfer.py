"""NumPy views moved to a back end with their strides, offsets and shared memory intact."""

import numpy as np


def owner(view):
    while view.base is not None:
        view = view.base
    return view


def upload_views(backend, *values):
    """Each array over a copy of its whole buffer, which starts aligned. Other values stay as they are."""
    buffers = {}

    def move(view):
        whole = owner(view)
        if id(whole) not in buffers:
            buffers[id(whole)] = backend.buffer(whole.nbytes + 16)
            backend.write(buffers[id(whole)][: whole.nbytes], whole.ravel("K").view(np.uint8))
        offset = view.ctypes.data - whole.ctypes.data if view.size else 0
        return backend.view(buffers[id(whole)], offset, view.dtype, view.shape, view.strides)

    return [move(value) if isinstance(value, np.ndarray) else value for value in values]


def run(backend, op, *args, **keywords):
    """The op on uploaded views of its arguments, and the result back on the host."""
    moved = upload_views(backend, *args, *keywords.values())
    result = op(*moved[: len(args)], **dict(zip(keywords, moved[len(args) :], strict=True)))
    assert isinstance(result, backend.xp.ndarray)
    return backend.download(result)

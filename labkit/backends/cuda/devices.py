"""The GPUs of this machine, asked of CuPy if it is installed."""

from functools import cache

from labkit.backends.cuda import nvrtc


@cache
def probe() -> tuple[int, str]:
    """The number of GPUs, and why there are none."""
    try:
        import cupy
    except Exception as error:  # conda's CuPy raises TypeError outside its environment
        cause = str(error).strip().partition("\n")[0]
        return 0, f"CuPy did not import ({cause}). Install cupy-cuda13x or cupy-cuda12x"
    try:
        return cupy.cuda.runtime.getDeviceCount(), "no GPU is visible. See CUDA_VISIBLE_DEVICES"
    except RuntimeError as error:
        return 0, f"there is no usable NVIDIA driver or GPU ({error}). Install or update the driver"


def gpu_count() -> int:
    return probe()[0]


def gpu_arch(device: int | None = None) -> str | None:
    """What to compile for a GPU, by default the current one, such as "sm_90". None if there is no GPU."""
    if not gpu_count():
        return None
    import cupy

    return nvrtc.nearest_arch(int(cupy.cuda.Device(device).compute_capability))

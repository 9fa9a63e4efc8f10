"""Where the CUDA headers are: in wheels, a conda environment or the system's toolkit."""

import os
from functools import cache
from pathlib import Path

# By how a header's name starts, a file that its package always holds.
_PACKAGES = {
    ("crt/",): "crt/mma.h",
    ("cuda/", "cub/", "nv/", "thrust/"): "cuda/std/version",
    ("cuda", "mma.h", "cooperative_groups"): "cuda_fp16.h",
}


@cache
def include_folders(major: int) -> tuple[str, ...]:
    """Those of cuda_fp16.h and the like, of CUB and libcu++, and of crt/, as far as they are installed."""
    from cuda.pathfinder import find_nvidia_header_directory

    folders = [folder for name in ("cudart", "cccl") if (folder := find_nvidia_header_directory(name))]
    if not folders:
        return ()
    # mma.h only wraps crt/mma.h, which is packaged apart from it, and which pathfinder does not look for.
    runtime = Path(folders[0])
    toolkits = [
        *map(os.environ.get, ("CUDA_PATH", "CUDA_HOME")),
        f"/usr/local/cuda-{major}",
        "/usr/local/cuda",
    ]
    places = [
        runtime,
        runtime.parent.parent / "cuda_nvcc/include",  # CUDA 12's wheel
        *(Path(toolkit, "include") for toolkit in toolkits if toolkit),
    ]
    crt = [str(place) for place in places if (place / "crt/mma.h").is_file()]
    return tuple(dict.fromkeys([*folders, *crt[:1]]))


def lacks_package_of(header: str, major: int) -> bool:
    """Whether the installation is why `header` was not found, rather than a misspelling."""
    held = next((held for starts, held in _PACKAGES.items() if header.startswith(starts)), None)
    return held is not None and not any(Path(folder, held).is_file() for folder in include_folders(major))

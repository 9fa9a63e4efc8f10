"""The GPU: NVRTC compiles, and the driver launches. Only `backend` and `kernel` need CuPy."""

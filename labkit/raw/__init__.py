"""Hand-written CUDA kernels: launched with checked arguments on either back end, and inspected."""

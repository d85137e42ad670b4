"""Shared code of the numba kernels. Each is serial; `core.threads` runs them in parallel."""

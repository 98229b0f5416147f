"""The CPU back end: a traced plan, run by a team of threads on kernels that Numba compiles."""

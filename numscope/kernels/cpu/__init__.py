"""The Numba back end. Apart from `backend`, it works on NumPy arrays and needs no torch.

Kernels are written on vectors of 16 values (`vectors`), which Numba compiles and caches (`jit`).
Recipes and dtypes are data, so each kernel compiles once.
"""

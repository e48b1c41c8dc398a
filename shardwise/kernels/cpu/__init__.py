"""Fused twins of the plain kernels, compiled by Numba when a large block first needs them."""

"""Twins of the plain kernels for GPUs. NAME.py launches the source in NAME.cu; the host never waits."""

"""Sweeps as Pallas TPU kernels that accumulate along a sequential grid axis."""

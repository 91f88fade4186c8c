"""Sweeps as Pallas Mosaic GPU kernels."""

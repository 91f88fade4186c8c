"""Compiling, and what kernels call while they run."""

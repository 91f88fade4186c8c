"""Sweeps as LLVM vector code, called through `jax.ffi` on XLA's thread pool."""

"""Loops as LLVM text."""

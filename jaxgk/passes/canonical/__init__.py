"""Passes that put a program in the form that fuses."""

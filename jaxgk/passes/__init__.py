"""The passes. Each is a pure function from a program to a program; `pipeline` orders them."""

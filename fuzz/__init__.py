"""Fuzzing of our own parsers, and of the native kernels. `make fuzz` runs it."""

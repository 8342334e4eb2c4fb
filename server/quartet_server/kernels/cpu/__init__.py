"""The native CPU kernels: the C++ in `src`, and the Python that lays out its data."""

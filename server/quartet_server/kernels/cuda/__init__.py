"""The CUDA path: Triton kernels, and the backend that calls them. Under Triton's interpreter they run on a CPU."""

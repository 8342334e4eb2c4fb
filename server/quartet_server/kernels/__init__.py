"""The arithmetic of a model: native kernels for CPUs, Triton kernels for CUDA, and plain torch for everywhere else.

`backend` is the interface that all three implement, and `choice` picks one of them. The last two share `decoder_layer`.
"""

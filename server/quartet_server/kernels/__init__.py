"""The arithmetic: native CPU kernels, and the plain torch versions that run everywhere else."""

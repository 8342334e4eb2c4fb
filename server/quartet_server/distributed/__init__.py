"""Tensor parallelism between the ranks of one replica."""

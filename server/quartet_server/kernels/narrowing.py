"""What a model's `activations` allows the kernels."""

from enum import Flag, auto


class Narrowing(Flag):
    """The types to which activations may be rounded before a product. Each row is rounded alone."""

    NONE = 0
    INT8 = auto()
    """For quantised weights. On a GPU this allows FP8, for weights in FP8."""
    BFLOAT16 = auto()
    """For weights in bfloat16."""

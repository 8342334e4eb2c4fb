"""Floats of 8 and 4 bits in Triton. They are converted by moving their bits, which needs no support in the GPU."""

import triton
import triton.language as tl


@triton.jit
def widen(words, BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """From the top bits of int32s, which are floats that have no infinity, to float32."""
    exponent_bits: tl.constexpr = BITS - MANTISSA_BITS - 1
    kept: tl.constexpr = (((1 << (BITS - 1)) - 1) << (23 - MANTISSA_BITS)) - (1 << 31)
    too_small = ((words >> (8 - exponent_bits)) & kept).to(tl.float32, bitcast=True)
    return too_small * tl.full([], 2.0 ** (128 - (1 << (exponent_bits - 1))), tl.float32)  # by the two biases


@triton.jit
def from_stored(stored):
    """Reads KV, where bytes are FP8. Shifted by 7 bits, one is a float16 that is 256 times too small."""
    if stored.dtype == tl.uint8:
        wide = stored.to(tl.uint16)
        return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    else:
        return stored


@triton.jit
def to_fp8(values):
    """Rounds to the nearest FP8, and to the even one of two, as bytes. What is too large becomes the largest."""
    wide = values.to(tl.float32)
    sign = (wide.to(tl.int32, bitcast=True) >> 24) & 0x80
    magnitude = tl.minimum(tl.abs(wide), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the sum's last bit counts 2^-9, as one's does
    return (sign | tl.where(magnitude < 0.015625, subnormal, normal)).to(tl.uint8)

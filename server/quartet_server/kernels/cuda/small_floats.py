"""Floats of 8 and 4 bits in Triton. They are converted by moving their bits, which needs no support in the GPU."""

import triton
import triton.language as tl


@triton.jit
def widen(codes, BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """From int32 codes of floats that have no infinity, to float32."""
    bias: tl.constexpr = (1 << (BITS - MANTISSA_BITS - 2)) - 1
    magnitude = codes & ((1 << (BITS - 1)) - 1)
    normal = ((magnitude << (23 - MANTISSA_BITS)) + ((127 - bias) << 23)).to(tl.float32, bitcast=True)
    subnormal = magnitude.to(tl.float32) / (1 << (bias + MANTISSA_BITS - 1))
    value = tl.where(magnitude < (1 << MANTISSA_BITS), subnormal, normal)
    return tl.where(codes == magnitude, value, -value)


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

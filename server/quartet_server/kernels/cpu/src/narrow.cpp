// Products of quantised weights with activations that are rounded to 8 bits, in blocks within one row.
//
// A weight is (code - centre) * scale + offset. A task takes its panels a stretch at a time: it widens the stretch's
// scales and offsets, spreads its codes into bytes unless they can be read as they lie, and runs every tile over it.
// A row meets the same operations in the same order in any tile, so its result does not depend on the rows beside it.
#include "method.h"

#if defined(__AVX2__)
#include "bytes.h"

namespace {

constexpr int kStretch = 256;
constexpr int kMostBlocks = kStretch / (kCodeBlock / 2);
constexpr int kAheadBytes = 4096;

// Twice the value of each 4-bit float is a whole number, of at most this magnitude.
constexpr int kFp4Centre = 12;
constexpr uint8_t kFp4Bytes[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct Iq4Bytes {
  uint8_t bytes[16] = {};
  constexpr Iq4Bytes() {
    for (int i = 0; i < 16; ++i) bytes[i] = kIq4Levels[i] + 128;
  }
};
constexpr Iq4Bytes kIq4Bytes;

int centre_of(Encoding encoding) {
  switch (encoding) {
    case kUint2: return 2;
    case kUint3: return 4;
    case kUint4: return 8;
    case kUint5: return 16;
    case kUint6: return 32;
    case kFp4: return kFp4Centre;
    default: return 128;
  }
}

// The code that stands for 0 in a group with no zero point of its own.
int zero_of(const Quantization& quantization) {
  const Encoding encoding = quantization.encoding;
  return quantization.zero + (encoding == kFp4 || encoding == kIq4 ? centre_of(encoding) : 0);
}

// Writes a stretch's codes as an 8-bit plane has them.
template <int LowBits, int HighBits = 0>
void spread(const Matrix& matrix, size_t panel, int first, int end, const uint8_t (*table)[16], Bits* bytes) {
  const Plane<LowBits> low_plane(matrix.panels, panel, matrix.inputs);
  const Plane<HighBits> high_plane(matrix.quantization->high_codes, panel, matrix.inputs);
  constexpr int kTogether = 4;  // quads, which fill whole rows of any plane
  for (int input = first; input < end; input += kTogether * kQuad) {
    const Plane<LowBits> low(low_plane.at(input), 0, 0);
    const Plane<HighBits> high(high_plane.at(input), 0, 0);
    Prefetch::along(low.at(0), kAheadBytes, 0).template fetch<locality_for(1)>(0, low.offset(kTogether * kQuad));
    Prefetch{reinterpret_cast<const char*>(high.at(0)) + kAheadBytes, 0}.fetch(0, high.offset(kTogether * kQuad));
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kTogether; ++i) {
      Bits codes = low.quads(i / 2, i % 2);
      if constexpr (HighBits > 0) codes |= high.quads(i / 2, i % 2) << LowBits;
      *bytes++ = LowBits == 4 && !HighBits && table ? look_up(*table, codes) : codes;
    }
  }
}

// Returns a stretch's codes in bytes, either where they lie or in `buffer`.
const uint8_t* bytes_of(const Matrix& matrix, size_t panel, int first, int end, Bits* buffer) {
  switch (matrix.quantization->encoding) {
    case kUint2: spread<2>(matrix, panel, first, end, nullptr, buffer); break;
    case kUint3: spread<2, 1>(matrix, panel, first, end, nullptr, buffer); break;
    case kUint4: spread<4>(matrix, panel, first, end, nullptr, buffer); break;
    case kUint5: spread<4, 1>(matrix, panel, first, end, nullptr, buffer); break;
    case kUint6: spread<4, 2>(matrix, panel, first, end, nullptr, buffer); break;
    case kFp4: spread<4>(matrix, panel, first, end, &kFp4Bytes, buffer); break;
    case kIq4: spread<4>(matrix, panel, first, end, &kIq4Bytes.bytes, buffer); break;
    default: return Plane<8>(matrix.panels, panel, matrix.inputs).at(first);
  }
  return reinterpret_cast<const uint8_t*>(buffer);
}

// The scales and offsets of one stretch of a panel, each as [blocks][2].
struct StretchNumbers {
  Vec scales[kMostBlocks][2];
  Vec offsets[kMostBlocks][2];
  bool has_offsets;

  template <Dtype kDtype>
  __attribute__((noinline)) void widen(const Quantization& quantization, size_t panel, int first, int blocks) {
    const int32_t* const groups = quantization.groups + first;
    const int step = quantization.narrow_block;
    const size_t first_group = panel * quantization.group_count;
    const auto each = [&](auto visit) {
      for (int block = 0; block < blocks; ++block) {
        const int group = groups[block * step];
        for (int half : {0, 1}) visit(block, half, group, (first_group + group) * kPanel + half * kLanes);
      }
    };
    const auto of_block = [&](const void* table, int group, int half) {
      const size_t block = panel * quantization.block_count + quantization.blocks[group];
      return widen_table(table, kFloat16, block * kPanel + half * kLanes);
    };
    const auto fetch_ahead = [](const void* table, size_t byte) {
      __builtin_prefetch(static_cast<const char*>(table) + byte + kAheadBytes / 8);
    };
    constexpr int kScaleBytes = kDtype == kFloat32 ? 4 : kDtype == kInt8 ? 1 : 2;

    const float* const factors = quantization.factors + panel * kPanel;
    const float unit = quantization.encoding == kFp4 ? 0.5f : 1.f;
    const Vec units[] = {load(factors) * unit, load(factors + kLanes) * unit};
    const void* const scale_table = quantization.scales;
    each([&](int block, int half, int, size_t index) {
      if (!half) fetch_ahead(scale_table, index * kScaleBytes);
      scales[block][half] = widen_table(scale_table, kDtype, index) * units[half];
    });
    if (quantization.blocks)
      each([&](int block, int half, int group, size_t) {
        scales[block][half] *= of_block(quantization.block_scales, group, half);
      });

    const int centre = centre_of(quantization.encoding);
    const int zero = zero_of(quantization);
    has_offsets = quantization.zeros || quantization.minimums || zero != centre;
    if (const uint8_t* const zeros = quantization.zeros)
      each([&](int block, int half, int, size_t index) {
        if (!half) fetch_ahead(zeros, index);
        const Ints below_centre = centre - zero - widen_bytes(zeros + index);
        offsets[block][half] = __builtin_convertvector(below_centre, Vec) * scales[block][half];
      });
    else if (has_offsets)
      each([&](int block, int half, int, size_t) {
        offsets[block][half] = float(centre - zero) * scales[block][half];
      });
    if (quantization.minimums)
      each([&](int block, int half, int group, size_t index) {
        if (!half) fetch_ahead(quantization.minimums, index * kScaleBytes);
        Vec minimums = widen_table(quantization.minimums, kDtype, index);
        if (quantization.block_minimums) minimums *= of_block(quantization.block_minimums, group, half);
        offsets[block][half] -= minimums;
      });
  }

  void widen(const Quantization& quantization, size_t panel, int first, int blocks) {
    switch (quantization.scale_dtype) {
      case kFloat32: return widen<kFloat32>(quantization, panel, first, blocks);
      case kFloat16: return widen<kFloat16>(quantization, panel, first, blocks);
      case kBfloat16: return widen<kBfloat16>(quantization, panel, first, blocks);
      case kInt8: return widen<kInt8>(quantization, panel, first, blocks);
    }
  }
};

template <class Block>
void multiply_share(const Job& job, const Share& share) {
  using Codes = Plane<Block::kCodeBits>;
  const Matrix& matrix = job.matrix;
  Bits buffer[2 * kStretch / kQuad];
  StretchNumbers numbers;
  alignas(Vec) TileSums sums[kMostSums];  // [panels][tiles], one of which is 1
  std::memset(sums, 0, share.panels * share.tiles * sizeof(TileSums));

  for (int first = 0; first < matrix.inputs; first += kStretch) {
    const int blocks = divide_up(std::min(kStretch, matrix.inputs - first), Block::kInputs);
    for (int i = 0; i < share.panels; ++i) {
      const size_t panel = share.first_panel + i * share.panel_step;
      numbers.widen(*matrix.quantization, panel, first, blocks);
      const uint8_t* const codes = Block::kCodeBits == 4
                                       ? Codes(matrix.panels, panel, matrix.inputs).at(first)
                                       : bytes_of(matrix, panel, first, first + blocks * Block::kInputs, buffer);
      const bool streams = codes != reinterpret_cast<const uint8_t*>(buffer);
      for (int tile = 0; tile < share.tiles; ++tile) {
        if (first + kStretch >= matrix.inputs) job.fetch_output(panel, share.first_tile + tile);
        const Prefetch ahead = streams && tile == 0
                                   ? Prefetch::along(codes, kAheadBytes, Codes::offset(Block::kInputs))
                                   : Prefetch{reinterpret_cast<const char*>(codes), 0};
        with_rows(job.rows_of(share.first_tile + tile), [&](auto rows) {
          const auto* const inputs = reinterpret_cast<const typename Block::Packed*>(
                                         job.inputs_of(share.first_tile + tile)) + first / Block::kInputs * rows;
          add_blocks<rows, Block>(inputs, codes, reinterpret_cast<const float*>(numbers.scales), blocks, ahead,
                                  sums[i + tile]);
          if (numbers.has_offsets)
            add_offsets<rows, Block>(inputs, reinterpret_cast<const float*>(numbers.offsets), blocks, sums[i + tile]);
        });
      }
    }
  }
  for (int i = 0; i < share.panels; ++i)
    for (int tile = 0; tile < share.tiles; ++tile)
      job.finish(share.first_panel + i * share.panel_step, share.first_tile + tile, sums[i + tile]);
}

template <class Block>
Method method_for(const Quantization& quantization) {
  const int words = sizeof(typename Block::Packed) / sizeof(float);
  const Packing packing{Block::kInputs, words, centre_of(quantization.encoding), pack_bytes<Block>};
  return {packing, kMostSums, multiply_share<Block>};
}

template <bool Vnni>
Method method_with(const Quantization& quantization) {
  if (quantization.narrow_block < kCodeBlock) return method_for<ByteBlock<8, 4, 1, Vnni>>(quantization);
  if (quantization.encoding == kUint4) return method_for<ByteBlock<4, 8, 1, Vnni>>(quantization);
  return method_for<ByteBlock<8, 4, 2, Vnni>>(quantization);
}

}  // namespace

Method narrow_method(const Matrix& matrix) {
#if defined(__AVX512F__)
  if (__builtin_cpu_supports("avx512vnni")) return method_with<true>(*matrix.quantization);
#endif
  return method_with<false>(*matrix.quantization);
}

int32_t qt_multiplies_bytes() { return true; }

#else

Method narrow_method(const Matrix&) { return widening_method(); }

int32_t qt_multiplies_bytes() { return false; }

#endif

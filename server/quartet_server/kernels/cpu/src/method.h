// How linear.cpp, which shares products among threads, speaks to the code for each kind of weight.
#pragma once

#include "adapters.h"
#include "tile.h"

// A tile's sums, with its rows rounded up to a multiple of four, so that they can be changed four vectors at a time.
using TileSums = float[divide_up(kTileRows, 4) * 4 * kPanel];

// How many panels a task of one tile reads at once, and how far ahead it prefetches. Zen 3 (AVX2) reads half as fast
// again from four places as from one. Zen 4 (AVX-512) does the opposite. prefetch.h has what Intel's cores need.
constexpr int kStreams = kLanes == 16 ? 1 : 4;
constexpr int kStreamAheadBytes = kLanes == 16 ? 8192 : 512;

// The most sums of tiles that one task holds at a time.
constexpr int kMostSums = 24;

// How a tile's inputs are packed: as [units][rows][words]. Matrices that agree in all of this can share them.
struct Packing {
  int unit;   // steps of the depth
  int words;  // the size of one row's unit, in 32 bits
  int centre;
  // Copies one row into a tile of `rows` rows. `packed` points at that row's first unit.
  void (*pack)(const float* row, int depth, int centre, float* packed, int rows);
};

// One matrix, times rows that are packed into tiles.
struct Job {
  const Matrix& matrix;
  const Fused& fused;
  int rows;
  int height;  // of every tile but the last
  size_t tile_words;
  const float* packed;
  float* output;
  Terms* terms;  // or null if no row has an adapter's term

  int rows_of(int tile) const { return std::min(height, rows - tile * height); }
  const float* inputs_of(int tile) const { return packed + tile * tile_words; }

  // Asks for the memory that `finish` will write. Its rows are far apart, so the processor would not foresee them.
  void fetch_output(int panel, int tile) const;

  // Applies the adapters, the bias and the activation to a tile's sums, and writes them to the panel's columns of the output.
  void finish(int panel, int tile, float* sums) const;
};

// One task's part of a job: several tiles times one panel, or one tile times up to kStreams panels.
struct Share {
  int first_panel;
  int panel_step;
  int panels;
  int first_tile;
  int tiles;
};

struct Method {
  Packing packing;
  int most_tiles;  // in a share
  void (*multiply)(const Job& job, const Share& share);
};

Method plain_method(const Matrix& matrix);
Method widening_method();
Method narrow_method(const Matrix& matrix);

inline void pack_floats(const float* row, int depth, int, float* packed, int rows) {
  pack_row(row, depth, packed, rows);
}

constexpr Packing kFloatPacking{kPanel, kPanel, 0, pack_floats};

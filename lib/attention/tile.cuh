// Some rows of a matrix in shared memory, as the copy engine's 128-byte swizzle leaves them.
//
// A row is cut into chunks of 16 bytes, and eight chunks of every row make a panel. Within a panel,
// row r has chunk c at place c ^ (r % 8), so a column of eight chunks touches every bank once.
#pragma once

#include "attention/arrays.cuh"

namespace jaxops::attention {

template <class Of, int Rows>
struct Tile {
  using Matrix = Of;
  static constexpr int kRows = Rows, kChunks = Of::kPadded * Of::kBytes / 16;
  static constexpr int kPanels = (kChunks + 7) / 8, kPanelBytes = 128 * Rows;
  static constexpr int kBytes = kPanels * kPanelBytes;

  u8* start;  // A multiple of 1024.

  JAXOPS_FN u8* chunk(u32 row, u32 c) const {
    return start + c / 8 * kPanelBytes + 128 * row + 16 * (c % 8 ^ row % 8);
  }

  JAXOPS_FN u8* end() const { return start + kBytes; }
};

template <int Rows>
struct Tile<Absent, Rows> {
  static constexpr int kBytes = 0;

  u8* start;

  JAXOPS_FN u8* end() const { return start; }
};

// The same rows of two matrices, which the two products of a pair of scores take.
template <class First, class Second, int Rows>
struct Tiles {
  static constexpr int kBytes = Tile<First, Rows>::kBytes + Tile<Second, Rows>::kBytes;

  Tile<First, Rows> first;
  Tile<Second, Rows> second;

  JAXOPS_FN explicit Tiles(u8* start) : first{start}, second{first.end()} {}

  template <class Copier>
  JAXOPS_FN void fetch(Copier& copier, int batch, int top) const {
    copier.copy(first, batch, top);
    if constexpr (kPresent<Second>) copier.copy(second, batch, top);
  }
};

}  // namespace jaxops::attention

// Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3".
#pragma once

#include "kernels/math.cuh"

namespace jaxops {

// Both words of the result, with the first one high.
JAXOPS_FN u64 threefry(u32 key0, u32 key1, u32 x, u32 y) {
  constexpr int kTurns[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const u32 key[] = {key0, key1, key0 ^ key1 ^ 0x1bd11bda};
  x += key[0], y += key[1];
#pragma unroll
  for (int round = 0; round < 20; ++round) {
    const int turn = kTurns[round % 8], injected = round / 4 + 1;
    x += y;
    y = (y << turn | y >> (32 - turn)) ^ x;
    if (round % 4 == 3) x += key[injected % 3], y += key[(injected + 1) % 3] + injected;
  }
  return u64(x) << 32 | y;
}

}  // namespace jaxops

// SHA-256, as FIPS 180-4 defines it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>

namespace jaxops {

// In lower-case hexadecimal.
inline std::string Sha256(std::string message) {
  using std::rotr;

  // The constants are the first 32 bits of the fractions of the primes' square and cube roots.
  const auto fraction = [](double root) { return uint32_t(uint64_t(root * 0x1p32)); };
  std::array<uint32_t, 8> hash;
  std::array<uint32_t, 64> constants;
  for (size_t n = 2, found = 0; found < constants.size(); ++n) {
    size_t factor = 2;
    while (n % factor) ++factor;
    if (factor < n) continue;
    if (found < hash.size()) hash[found] = fraction(std::sqrt(n));
    constants[found++] = fraction(std::cbrt(n));
  }

  const uint64_t bits = 8 * message.size();
  message += '\x80';
  while (message.size() % 64 != 56) message += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) message += char(bits >> shift);

  for (size_t block = 0; block < message.size(); block += 64) {
    uint32_t words[64] = {};
    for (int i = 0; i < 64; ++i) words[i / 4] = words[i / 4] << 8 | uint8_t(message[block + i]);
    for (int i = 16; i < 64; ++i) {
      const uint32_t x = words[i - 15], y = words[i - 2];
      words[i] = words[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + words[i - 7] +
                 (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
    }
    auto state = hash;
    for (int i = 0; i < 64; ++i) {
      const auto [a, b, c, d, e, f, g, h] = state;
      const uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                             constants[i] + words[i];
      const uint32_t second =
          (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      state = {first + second, a, b, c, d + first, e, f, g};
    }
    std::ranges::transform(hash, state, hash.begin(), std::plus());
  }

  std::string digits;
  for (const uint32_t word : hash) {
    for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[word >> shift & 15];
  }
  return digits;
}

}  // namespace jaxops

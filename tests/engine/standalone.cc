// Runs one kernel as a program, for the sanitizers. It follows the kernel's source, which defines
// grid0 and grid1, and is built over the emulator's cuda.h.
//
// The standard input is a series of fields, each a 64-bit size in bytes and then the bytes: the
// grids, the bytes of shared memory, the geometry, the tensor maps with a buffer's number for each
// address, how far to misalign each buffer, and then every buffer. The buffers go to the standard
// output afterwards. Each has an allocation that ends where it does.
#include <stdio.h>

namespace {

using Word = unsigned long long;

struct Field {
  char* allocation;
  Word skew, size;

  char* bytes() const { return allocation + skew; }
  Word word(int i) const { return reinterpret_cast<Word*>(bytes())[i]; }
};

Field Read(Word skew = 0) {
  Word size;
  if (fread(&size, sizeof size, 1, stdin) != 1) abort();
  const Field field = {static_cast<char*>(malloc(skew + size)), skew, size};
  if (fread(field.bytes(), 1, size, stdin) != size) abort();
  return field;
}

}  // namespace

int main() {
  const Field grids = Read(), shared = Read(), geometry = Read(), tensors = Read(), skews = Read();
  Buffers addresses;
  constexpr int kCount = sizeof addresses / sizeof(void*);
  Field buffers[kCount];
  for (int i = 0; i < kCount; ++i) {
    buffers[i] = Read(skews.word(i));
    addresses.at[i] = buffers[i].bytes();
  }

  alignas(64) Word maps[4][16] = {};
  memcpy(maps, tensors.bytes(), tensors.size);
  for (auto& map : maps) map[0] = Word(addresses.at[map[0]]);

  void* arguments[] = {&addresses, geometry.size ? static_cast<void*>(geometry.bytes()) : maps};
  grid0(grids.word(0), grids.word(1), shared.word(0), arguments);
  if (grids.size > 2 * sizeof(Word)) grid1(grids.word(2), grids.word(3), 0, arguments);

  for (const Field& buffer : buffers) fwrite(buffer.bytes(), 1, buffer.size, stdout);
}

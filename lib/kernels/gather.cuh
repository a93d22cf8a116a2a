// A gather is a view whose offsets come from an index. So it is an operand like any other, and any
// plan serves it.
#pragma once

#include "kernels/view.cuh"

namespace jaxops {

// A table of `Length` slices, `Step` elements apart, and the array of type I that chooses among
// them. `Within` leads from an offset among the gathered elements to one in a slice, and `Entry` to
// one in the index. No index leads outside the table.
template <class Within, u64 Length, u64 Step, int Buffer, class I, class Entry>
struct Indexed : Within {
  template <class Index>
  static JAXOPS_FN Index find(void* const* buffers, Index n) {
    const I index = Vector<I, 1>::load(buffers[Buffer], Entry::at(n), Index(Entry::kStart))[0];
    const Index slice = kSigned<I> && index < I(0) ? 0 : u64(index) < Length ? index : Length - 1;
    return slice * Index(Step) + Within::at(n);
  }
};

}  // namespace jaxops

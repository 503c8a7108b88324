// What the entry points share for checking their buffers.

#pragma once

#include "parallel.h"

namespace fca {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Counts = ffi::BufferR1<ffi::S32>;

template <class Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<Index> shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(shape.begin(), shape.end(), dimensions.begin(), dimensions.end());
}

}  // namespace fca

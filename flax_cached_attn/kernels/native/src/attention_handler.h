// The entry point for attention. Every shape is checked here, before the kernel sees a pointer.

#pragma once

#include "attention.h"
#include "buffers.h"

namespace fca {
namespace {

ffi::Error Attend(ffi::ThreadPool pool, ffi::BufferR4<ffi::F32> query, ffi::AnyBuffer key,
                  ffi::AnyBuffer value, Floats key_scale, Floats value_scale, Counts offsets,
                  Counts lengths, ffi::Result<ffi::BufferR4<ffi::F32>> output, int64_t window,
                  float scale, float softcap) {
  if (key.dimensions().size() != 4) return ffi::Error::InvalidArgument("keys must have four axes");
  const auto q = query.dimensions();
  const Index batch = q[0], time = q[1], heads = q[2], key_dim = q[3];
  const Index capacity = key.dimensions()[1], kv_heads = key.dimensions()[2];
  const Index value_dim = output->dimensions()[3];
  const bool scales_fit = HasShape(key_scale, {batch, capacity, kv_heads}) &&
                          HasShape(value_scale, {batch, capacity, kv_heads});
  if (!HasShape(key, {batch, capacity, kv_heads, key_dim}) ||
      !HasShape(value, {batch, capacity, kv_heads, value_dim}) ||
      !HasShape(*output, {batch, time, heads, value_dim}) || !HasShape(offsets, {batch}) ||
      !HasShape(lengths, {batch}) || key.element_type() != value.element_type() ||
      (key.element_type() == ffi::S8 && !scales_fit) || capacity < 1 || kv_heads < 1 ||
      heads % kv_heads || window < 0) {
    return ffi::Error::InvalidArgument("the queries, keys, values and scales do not fit together");
  }
  if (output->element_count() == 0) return ffi::Error::Success();

  const auto run = [&](auto element) {
    using T = decltype(element);
    Attention<T>{query.typed_data(), static_cast<const T*>(key.untyped_data()),
                 static_cast<const T*>(value.untyped_data()), key_scale.typed_data(),
                 value_scale.typed_data(), offsets.typed_data(), lengths.typed_data(),
                 output->typed_data(), batch, time, heads, kv_heads, key_dim, value_dim, capacity,
                 window, scale, softcap}
        .Run(Workers(pool));
    return ffi::Error::Success();
  };
  switch (key.element_type()) {
    case ffi::F32: return run(float{});
    case ffi::BF16: return run(BFloat16{});
    case ffi::S8: return run(int8_t{});
    default: return ffi::Error::InvalidArgument("the cache must be float32, bfloat16 or int8");
  }
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fca_attend, Attend,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<ffi::BufferR4<ffi::F32>>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
        .Arg<Floats>().Arg<Floats>().Arg<Counts>().Arg<Counts>()
        .Ret<ffi::BufferR4<ffi::F32>>()
        .Attr<int64_t>("window").Attr<float>("scale").Attr<float>("softcap"));

#pragma GCC visibility pop

}  // namespace fca

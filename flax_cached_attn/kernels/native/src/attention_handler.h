// The entry point for attention. Every shape is checked here, before the kernel sees a pointer.

#pragma once

#include "attention.h"
#include "buffers.h"

namespace fca {
namespace {

// An optional operand is empty when the call does not have it.
template <class Buffer>
auto DataOrNull(const Buffer& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

// The keys, values and scales may hold a stack of layers as further rows, of which `layer` is read.
ffi::Error Attend(ffi::ThreadPool pool, ffi::BufferR4<ffi::F32> query, ffi::AnyBuffer key,
                  ffi::AnyBuffer value, Floats key_scale, Floats value_scale, Counts offsets,
                  Counts lengths, Counts prefix_lengths, ffi::BufferR2<ffi::F32> bias, Floats sinks,
                  ffi::BufferR2<ffi::PRED> key_mask, ffi::BufferR0<ffi::S32> layer,
                  ffi::Result<ffi::BufferR4<ffi::F32>> output, int64_t window, float scale,
                  float softcap) {
  if (key.dimensions().size() != 4) return ffi::Error::InvalidArgument("keys must have four axes");
  const auto q = query.dimensions();
  const Index batch = q[0], time = q[1], heads = q[2], key_dim = q[3];
  const auto k = key.dimensions();
  const Index rows = k[0], capacity = k[1], kv_heads = k[2];
  const Index value_dim = output->dimensions()[3];
  const bool scales_fit = HasShape(key_scale, {rows, capacity, kv_heads}) &&
                          HasShape(value_scale, {rows, capacity, kv_heads});
  if (!HasShape(key, {rows, capacity, kv_heads, key_dim}) ||
      !HasShape(value, {rows, capacity, kv_heads, value_dim}) ||
      !HasShape(*output, {batch, time, heads, value_dim}) || !HasShape(offsets, {batch}) ||
      !HasShape(lengths, {batch}) || key.element_type() != value.element_type() ||
      (key.element_type() == ffi::S8 && !scales_fit) || capacity < 1 || kv_heads < 1 ||
      heads % kv_heads || window < 0 || rows < batch || (batch && rows % batch)) {
    return ffi::Error::InvalidArgument("the queries, keys, values and scales do not fit together");
  }
  if (output->element_count() == 0) return ffi::Error::Success();

  const Index ahead = DataOrNull(prefix_lengths) ? time - 1 : 0;
  const Index behind = std::max((window ? std::min(window, capacity) : capacity) - 1, ahead);
  const Index distances = bias.dimensions()[1];
  if ((DataOrNull(prefix_lengths) && !HasShape(prefix_lengths, {batch})) ||
      (DataOrNull(key_mask) && !HasShape(key_mask, {batch, capacity})) ||
      (DataOrNull(sinks) && !HasShape(sinks, {heads})) ||
      (DataOrNull(bias) && (bias.dimensions()[0] != heads || distances <= behind + ahead))) {
    return ffi::Error::InvalidArgument("the prefixes, bias, sinks or mask do not fit the queries");
  }

  const Index first_row = std::clamp<Index>(*layer.typed_data(), 0, rows / batch - 1) * batch;
  const Index first = first_row * capacity * kv_heads;
  const Index first_scale = key.element_type() == ffi::S8 ? first : 0;

  const auto run = [&](auto element) {
    using T = decltype(element);
    Attention<T>{query.typed_data(), static_cast<const T*>(key.untyped_data()) + first * key_dim,
                 static_cast<const T*>(value.untyped_data()) + first * value_dim,
                 key_scale.typed_data() + first_scale, value_scale.typed_data() + first_scale,
                 offsets.typed_data(), lengths.typed_data(),
                 DataOrNull(prefix_lengths), DataOrNull(bias), DataOrNull(sinks),
                 DataOrNull(key_mask),
                 output->typed_data(), batch, time, heads, kv_heads, key_dim, value_dim, capacity,
                 distances, distances - 1 - ahead, window, scale, softcap}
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
        .Arg<Counts>().Arg<ffi::BufferR2<ffi::F32>>().Arg<Floats>()
        .Arg<ffi::BufferR2<ffi::PRED>>().Arg<ffi::BufferR0<ffi::S32>>()
        .Ret<ffi::BufferR4<ffi::F32>>()
        .Attr<int64_t>("window").Attr<float>("scale").Attr<float>("softcap"));

#pragma GCC visibility pop

}  // namespace fca

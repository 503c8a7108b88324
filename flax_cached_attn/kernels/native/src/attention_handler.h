// The entry point for attention. Every shape is checked here, before the kernel sees a pointer.

#pragma once

#include "buffers.h"
#include "shared_prompts.h"

namespace fca {
namespace {

using Limits = ffi::BufferR2<ffi::S32>;

// An optional operand is empty when the call does not have it.
template <class Buffer>
auto DataOrNull(const Buffer& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

// The keys, values and scales, of the prompts too, may hold a stack of layers as further rows, of
// which `layer` is read.
ffi::Error Attend(ffi::ThreadPool pool, ffi::BufferR4<ffi::F32> query, ffi::AnyBuffer key,
                  ffi::AnyBuffer value, Floats key_scale, Floats value_scale, Counts offsets,
                  Counts lengths, Limits ahead, Limits behind, ffi::AnyBuffer own_key,
                  ffi::AnyBuffer own_value, Floats own_key_scale, Floats own_value_scale,
                  ffi::BufferR2<ffi::F32> bias, Floats sinks,
                  ffi::BufferR2<ffi::PRED> key_mask, ffi::AnyBuffer prompt_key,
                  ffi::AnyBuffer prompt_value, Floats prompt_key_scale, Floats prompt_value_scale,
                  Counts prompt_lengths, ffi::BufferR0<ffi::S32> layer,
                  ffi::Result<ffi::BufferR4<ffi::F32>> output, int64_t window, float scale,
                  float softcap, bool narrow) {
  if (key.dimensions().size() != 4) return ffi::Error::InvalidArgument("keys must have four axes");
  const auto q = query.dimensions();
  const Index batch = q[0], time = q[1], heads = q[2], key_dim = q[3];
  const auto k = key.dimensions();
  const Index rows = k[0], capacity = k[1], kv_heads = k[2];
  const Index value_dim = output->dimensions()[3];
  const auto fit = [&](auto& keys, auto& values, auto& key_scales, auto& value_scales, Index n,
                       Index second, Index third) {
    const bool scales_fit =
        HasShape(key_scales, {n, second, third}) && HasShape(value_scales, {n, second, third});
    return HasShape(keys, {n, second, third, key_dim}) &&
           HasShape(values, {n, second, third, value_dim}) &&
           keys.element_type() == key.element_type() &&
           values.element_type() == key.element_type() &&
           (key.element_type() != ffi::S8 || scales_fit);
  };
  const bool has_own = own_key.element_count();
  if (!fit(key, value, key_scale, value_scale, rows, capacity, kv_heads) ||
      (has_own && !fit(own_key, own_value, own_key_scale, own_value_scale, batch, time, kv_heads)) ||
      !HasShape(*output, {batch, time, heads, value_dim}) || !HasShape(offsets, {batch}) ||
      !HasShape(lengths, {batch}) || capacity < 1 || kv_heads < 1 ||
      heads % kv_heads || window < 0 || rows < batch || (batch && rows % batch)) {
    return ffi::Error::InvalidArgument("the queries, keys, values and scales do not fit together");
  }
  if (output->element_count() == 0) return ffi::Error::Success();

  const Index layers = rows / batch;
  Index prompts = 0, slots = 0;
  if (const auto p = prompt_key.dimensions(); prompt_key.element_count()) {
    if (p.size() == 4) prompts = p[0] / layers, slots = p[2];
    if (!prompts || batch % prompts || !HasShape(prompt_lengths, {batch}) ||
        !fit(prompt_key, prompt_value, prompt_key_scale, prompt_value_scale, layers * prompts,
             kv_heads, slots)) {
      return ffi::Error::InvalidArgument("the shared prompts do not fit the queries");
    }
  }

  const Index later = DataOrNull(ahead) ? time - 1 : 0, held = capacity + (has_own ? time : 0);
  const Index earlier = (window ? std::min(window, held) : held) - 1;
  const Index distances = bias.dimensions()[1];
  if ((DataOrNull(ahead) && !HasShape(ahead, {batch, time})) ||
      (DataOrNull(behind) && !HasShape(behind, {batch, time})) ||
      (DataOrNull(key_mask) && (has_own || !HasShape(key_mask, {batch, capacity}))) ||
      (DataOrNull(sinks) && !HasShape(sinks, {heads})) ||
      (DataOrNull(bias) && (bias.dimensions()[0] != heads || distances <= earlier + later))) {
    return ffi::Error::InvalidArgument("the spans, bias, sinks or mask do not fit the queries");
  }

  const Index chosen = std::clamp<Index>(*layer.typed_data(), 0, layers - 1);

  const auto run = [&](auto element) {
    using T = decltype(element);
    // The arrays from this head of a token on.
    const auto from = [&](Index first, auto& keys, auto& values, auto& key_scales,
                          auto& value_scales) {
      const Index first_scale = KeyBlock<T>::kScaled ? first : 0;
      return KeysAndValues<T>{static_cast<const T*>(keys.untyped_data()) + first * key_dim,
                              static_cast<const T*>(values.untyped_data()) + first * value_dim,
                              key_scales.typed_data() + first_scale,
                              value_scales.typed_data() + first_scale};
    };
    const auto cache = from(chosen * batch * capacity * kv_heads, key, value, key_scale, value_scale);
    const auto own =
        has_own ? from(0, own_key, own_value, own_key_scale, own_value_scale) : KeysAndValues<T>{};
    const Softmax softmax{value_dim, scale, softcap, DataOrNull(bias), heads * distances};
    Attention<T> attention{query.typed_data(), cache, own, offsets.typed_data(), lengths.typed_data(),
                           DataOrNull(ahead), DataOrNull(behind), DataOrNull(sinks),
                           DataOrNull(key_mask), output->typed_data(), batch, time, heads, kv_heads,
                           key_dim, value_dim, capacity, distances, distances - 1 - later, window,
                           narrow, softmax};
    const Workers workers(pool);
    if (prompts) {
      const auto stored = from(chosen * prompts * kv_heads * slots, prompt_key, prompt_value,
                               prompt_key_scale, prompt_value_scale);
      const SharedPrompts<T> shared{attention, stored, prompt_lengths.typed_data(), prompts, slots};
      attention.earlier = shared.Run(workers);
    }
    attention.Run(workers);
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
        .Arg<Limits>().Arg<Limits>()
        .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Floats>()
        .Arg<ffi::BufferR2<ffi::F32>>().Arg<Floats>()
        .Arg<ffi::BufferR2<ffi::PRED>>()
        .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Floats>().Arg<Counts>()
        .Arg<ffi::BufferR0<ffi::S32>>()
        .Ret<ffi::BufferR4<ffi::F32>>()
        .Attr<int64_t>("window").Attr<float>("scale").Attr<float>("softcap").Attr<bool>("narrow"));

#pragma GCC visibility pop

}  // namespace fca

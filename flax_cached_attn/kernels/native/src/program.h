// Reads the instructions that program.py writes, and checks each against the buffers that it names.
#pragma once

#include <deque>
#include <stdexcept>
#include <tuple>

#include "elementwise.h"
#include "pages.h"

namespace fca {

class Program {
 public:
  Program(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
          ffi::Span<const int64_t> code)
      : pool_(pool), next_(code.begin()), end_(code.end()) {
    for (size_t i = 0; i < args.size(); ++i) buffers_.push_back(*args.get<ffi::AnyBuffer>(i));
    for (size_t i = 0; i < results.size(); ++i) {
      buffers_.push_back(**results.get<ffi::AnyBuffer>(i));
    }
  }

  bool Ended() const { return next_ == end_; }
  Index Next() { return *Take(1); }

  void Evaluate(bool is_sum) {
    Expression e;
    e.is_sum = is_sum, e.shape = Take(e.rank = Next()), e.step = Take(e.steps = Next()), e.arrays = 1;
    Index depth = 0;
    for (Index s = 0; s < e.steps; ++s) {
      const Step step = Step(e.step[s]);
      Require(Step::kLoad <= step && step < Step::kCount && depth >= Operands(step));
      depth += 1 - Operands(step), e.arrays += step == Step::kLoad;
    }
    Require(depth == 1 && 0 < e.rank && e.rank <= e.kMostAxes && e.arrays <= e.kMostArrays);
    for (Index a = 0; a < e.arrays; ++a) {
      const auto [type, data, room] = Place();
      Require(type == ffi::F32 || type == ffi::BF16 || type == ffi::S8 || type == ffi::PRED);
      Require(a > 0 || !is_sum || type == ffi::F32);
      const Index* const strides = e.strides[a] = Take(e.rank);
      e.array[a] = {data, Index(ffi::ByteWidth(type)), strides[e.rank - 1]};
      Index last = 0;
      for (Index axis = 0; axis < e.rank; ++axis) {
        Require(e.shape[axis] > 0 && strides[axis] >= 0);
        last += (e.shape[axis] - 1) * strides[axis];
      }
      Require(last < room);
      if (a == 0) PreferHugePages(data, last * e.array[a].width);
    }
    e.Run(Workers(pool_));
  }

  // Calls an entry point, as XLA would, with the arrays and attributes that come next.
  template <class... Parameters>
  void Call(ffi::Error (*handler)(Parameters...)) {
    arrays_.clear();
    const ffi::Error error = std::apply(handler, std::tuple<Parameters...>{Get(Tag<Parameters>())...});
    if (error.failure()) throw std::invalid_argument(error.message());
  }

 private:
  template <class T>
  struct Tag {};

  static void Require(bool holds) {
    if (!holds) throw std::invalid_argument("the program does not fit its buffers");
  }

  const Index* Take(Index count) {
    Require(0 <= count && count <= end_ - next_);
    return std::exchange(next_, next_ + count);
  }

  // An array's type, its start, and how many elements lie between there and its buffer's end.
  std::tuple<ffi::DataType, char*, Index> Place() {
    const size_t number = Next(), offset = Next();
    const auto type = ffi::DataType(Next());
    Require(number < buffers_.size() && ffi::ByteWidth(type));
    const size_t bytes = buffers_[number].size_bytes();
    Require(offset <= bytes);
    return {type, static_cast<char*>(buffers_[number].untyped_data()) + offset,
            (bytes - offset) / ffi::ByteWidth(type)};
  }

  const XLA_FFI_Buffer* Array() {
    const auto [type, data, room] = Place();
    const Index rank = Next();
    const auto& array = arrays_.emplace_back(XLA_FFI_Buffer{
        XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType(type), data, rank,
        const_cast<Index*>(Take(rank))});
    Require(ffi::AnyBuffer(&array).element_count() <= size_t(room));
    return &array;
  }

  ffi::ThreadPool Get(Tag<ffi::ThreadPool>) { return pool_; }
  bool Get(Tag<bool>) { return Next(); }
  int64_t Get(Tag<int64_t>) { return Next(); }
  float Get(Tag<float>) { return Read<double>(Take(1)); }
  ffi::AnyBuffer Get(Tag<ffi::AnyBuffer>) { return ffi::AnyBuffer(Array()); }
  template <class T>
  ffi::Result<T> Get(Tag<ffi::Result<T>>) { return Get(Tag<T>()); }
  template <ffi::DataType Type, size_t Rank>
  ffi::Buffer<Type, Rank> Get(Tag<ffi::Buffer<Type, Rank>>) {
    const XLA_FFI_Buffer* const array = Array();
    const bool any_rank = std::is_same_v<ffi::Buffer<Type, Rank>, ffi::Buffer<Type>>;
    Require(ffi::DataType(array->dtype) == Type && (any_rank || array->rank == Index(Rank)));
    return ffi::Buffer<Type, Rank>(array);
  }

  ffi::ThreadPool pool_;
  const Index *next_, *end_;
  std::vector<ffi::AnyBuffer> buffers_;
  std::deque<XLA_FFI_Buffer> arrays_;  // those of the present call
};

}  // namespace fca

// Finds the rows of a matrix that repeat an earlier one, so that each is multiplied only once.
//
// Shapes are static, so a prompt is padded and a row that has ended stays in its batch. In most
// models all that padding holds the same numbers at every layer.
#pragma once

#include "parallel.h"

namespace fca {

// Meant to be thread_local, since its memory only grows.
class DistinctRows {
 public:
  // Returns how many rows are kept. A repeat may be missed, but unequal rows are never merged.
  Index Find(const float* x, Index rows, Index width) {
    kept_.clear(), places_.resize(rows), latest_.assign(kSlots, -1);
    for (Index r = 0; r < rows; ++r) {
      const float* const row = x + r * width;
      int32_t& place = latest_[Slot(row, width)];
      if (place < 0 || std::memcmp(row, x + kept_[place] * width, width * sizeof(float))) {
        place = kept_.size(), kept_.push_back(r);
      }
      places_[r] = place;
    }
    // Moving the rows and their results costs more than a few repeats do.
    const Index count = kept_.size();
    return rows - count > rows / 16 ? count : rows;
  }

  // The rows that are kept, one after another.
  const float* Gathered(const float* x, Index width) {
    const Index count = kept_.size();
    if (kept_.back() == count - 1) return x;
    float* const to = scratch_.Take(count * width);
    for (Index i = 0; i < count; ++i) {
      std::memcpy(to + i * width, x + kept_[i] * width, width * sizeof(float));
    }
    return to;
  }

  // Gives every row its result, from those of the kept rows at the start of `y`.
  void Spread(const Workers& workers, float* y, Index width) const {
    const Index rows = places_.size(), count = kept_.size();
    const auto copy = [&](Index r) {
      if (places_[r] != r) std::memcpy(y + r * width, y + places_[r] * width, width * sizeof(float));
    };
    // The later rows overwrite no result, so they can be shared out.
    workers.EachRow(rows, width, [&](Index r) {
      if (r >= count) copy(r);
    });
    for (Index r = count - 1; r >= 0; --r) copy(r);
  }

 private:
  static constexpr int kSlots = 256;

  static int Slot(const float* row, Index width) {
    uint32_t hash = 0;
    for (Index i = 0; i < std::min<Index>(width, 8); ++i) {
      hash = (hash + Read<uint32_t>(row + i)) * 0x9e3779b1;
    }
    return hash >> 24;
  }

  std::vector<Index> kept_, places_;
  std::vector<int32_t> latest_;
  Scratch scratch_;
};

}  // namespace fca

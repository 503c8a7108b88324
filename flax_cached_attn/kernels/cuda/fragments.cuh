// Turns stored numbers into the register fragments that the tensor cores multiply.
//
// The 32 lanes of a warp form 8 quads of 4. Of a product's 16 x 8 result, the lane at `place` in
// `quad` holds rows `quad` and `quad + 8` of columns `2 * place` and `2 * place + 1`. Of the
// operands it holds two words of those rows of `a`, and the matching two of column `quad` of `b`.
// A word is two 16-bit floats, or one TF32.
//
// A sum does not care in what order its terms come. So a lane takes whichever dimensions of a
// vector it can load in the fewest pieces, and no transposing load is needed for any type.

#define UNROLLED _Pragma("unroll")

constexpr bool HALF_OPERANDS = sizeof(Operand) == 2;
constexpr int PER_WORD = HALF_OPERANDS ? 2 : 1;

DEVICE float widened(float x) { return x; }
DEVICE float widened(bfloat16 x) { return from_bits(unsigned(x.bits) << 16); }
// Adding to the mantissa of 1.5 * 2^23 is several times quicker than the conversion instruction.
DEVICE float widened(signed char x) { return from_bits(0x4B400000 + x) - 12582912.0f; }

template <class T>
DEVICE T narrowed(float x) {
  if constexpr (sizeof(T) == 4) return x;
  else return T{static_cast<unsigned short>(rounded_pair(T(), x, 0))};
}

// One of `LANES` lanes' share of a vector of `DIM` numbers. Queries are shared out as keys are.
template <class T, int DIM, int LANES>
struct Share {
  static constexpr int SIZE = DIM / LANES;
  static constexpr int MOST = 16 / sizeof(Stored), DIVISOR = SIZE & -SIZE;
  static constexpr int PIECE = DIVISOR < MOST ? DIVISOR : MOST, BYTES = PIECE * sizeof(T);
  struct alignas(BYTES < 16 ? BYTES : 16) Piece { T numbers[PIECE]; };

  Piece pieces[SIZE / PIECE];

  static DEVICE int dimension(int lane, int i) {
    return (i / PIECE * LANES + lane) * PIECE + i % PIECE;
  }

  DEVICE void load(const void* vector, int lane) {
    UNROLLED for (int i = 0; i < SIZE / PIECE; ++i) {
      pieces[i] = static_cast<const Piece*>(vector)[i * LANES + lane];
    }
  }

  DEVICE T operator[](int i) const { return pieces[i / PIECE].numbers[i % PIECE]; }
};

// Two numbers as a word of half operands, or the first as a word of float32.
template <class Half = Operand, class T>
DEVICE unsigned word(T low, T high) {
  if constexpr (sizeof(Half) == 4) return bits_of(widened(low));
  else if constexpr (sizeof(T) == 2) return low.bits | unsigned(high.bits) << 16;
  else return rounded_pair(Half(), widened(low), widened(high));
}

template <class Numbers>
DEVICE unsigned word_at(const Numbers& share, int i) {
  return word(share[PER_WORD * i], share[PER_WORD * i + PER_WORD - 1]);
}

// `sums += a @ b`. With `FULL_FLOAT32`, each float32 is split into a TF32 and its remainder.
DEVICE void multiply_add(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  if constexpr (HALF_OPERANDS) {
    mma(Operand(), sums, a, b);
  } else {
    constexpr bool B_IS_TF32 = sizeof(Stored) < 4;
    unsigned a_high[4], a_low[4], b_high[2], b_low[2];
    UNROLLED for (int i = 0; i < 4; ++i) {
      a_high[i] = rounded_to_tf32(from_bits(a[i]));
      a_low[i] = bits_of(from_bits(a[i]) - from_bits(a_high[i]));
    }
    UNROLLED for (int i = 0; i < 2; ++i) {
      b_high[i] = B_IS_TF32 ? b[i] : rounded_to_tf32(from_bits(b[i]));
      b_low[i] = bits_of(from_bits(b[i]) - from_bits(b_high[i]));
    }
    if constexpr (FULL_FLOAT32) {
      // The tensor cores truncate their sums, which would build up over a long sequence.
      float product[4] = {};
      mma(float(), product, a_low, b_high);
      if constexpr (!B_IS_TF32) mma(float(), product, a_high, b_low);
      mma(float(), product, a_high, b_high);
      UNROLLED for (int i = 0; i < 4; ++i) sums[i] += product[i];
    } else {
      mma(float(), sums, a_high, b_high);
    }
  }
}

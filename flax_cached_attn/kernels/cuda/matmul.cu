// A few rows times one matrix of a stack. Every size is a constant that `MatmulPlan` prepends.
//
// Each weight is used once, so it goes straight from memory to a register. A block takes `WIDTH`
// columns. Its warps, and those of `SPLITS` blocks, take turns along the depth.

constexpr int THREADS = 32 * WARPS, TILES = (ROWS + 15) / 16;
// The depth of one product on the tensor cores, of which a lane holds a quarter.
constexpr int STEP = 8 * PER_WORD, LANE_DEPTH = STEP / 4;

using WeightShare = Share<Stored, WIDTH, 8>;
using Sums = float[WeightShare::SIZE][4];
struct alignas(8) Words { unsigned of[2]; };

// Adds `STEPS` products. The weights are all asked for first, so that their waits overlap.
DEVICE void add_products(Sums (&sums)[TILES], const Operand* x, const Stored* weights, int quad) {
  WeightShare shares[STEPS][LANE_DEPTH];
  UNROLLED for (int i = 0; i < STEPS * LANE_DEPTH; ++i) {
    int step = i / LANE_DEPTH, k = i % LANE_DEPTH;
    shares[step][k].load(weights + 1LL * (step * STEP + k) * COLUMNS, quad);
  }
  UNROLLED for (int step = 0; step < STEPS; ++step) {
    unsigned a[TILES][4];
    UNROLLED for (int half = 0; half < 2 * TILES; ++half) {
      int row = 8 * half + quad;
      Words words = {};
      if (row < ROWS) words = *reinterpret_cast<const Words*>(x + row * DEPTH + step * STEP);
      a[half / 2][half % 2] = words.of[0], a[half / 2][2 + half % 2] = words.of[1];
    }
    const WeightShare* share = shares[step];
    UNROLLED for (int d = 0; d < WeightShare::SIZE; ++d) {
      unsigned b[2] = {word(share[0][d], share[PER_WORD - 1][d]),
                       word(share[PER_WORD][d], share[LANE_DEPTH - 1][d])};
      UNROLLED for (int tile = 0; tile < TILES; ++tile) multiply_add(sums[tile][d], a[tile], b);
    }
  }
}

// `x` is `[ROWS, DEPTH]`, `stack` is `[LAYERS, DEPTH, COLUMNS]`, and `output`, which is still to
// be summed, is `[SPLITS, ROWS, COLUMNS]`.
KERNEL(THREADS) multiply(const Operand* __restrict__ x, const Stored* __restrict__ stack,
                         const int* layer, float* output) {
  int warp = thread_index() / 32, quad = thread_index() % 32 / 4, place = thread_index() % 4;
  int column = block_index() % (COLUMNS / WIDTH) * WIDTH, split = block_index() / (COLUMNS / WIDTH);
  const Stored* weights = stack + 1LL * min(max(*layer, 0), LAYERS - 1) * DEPTH * COLUMNS + column;

  Sums sums[TILES] = {};
  for (int turn = split * WARPS + warp; turn < DEPTH / (STEPS * STEP); turn += SPLITS * WARPS) {
    int k = turn * STEPS * STEP + place * LANE_DEPTH;
    add_products(sums, x + k, weights + 1LL * k * COLUMNS, quad);
  }

  // The odd length of a row spreads a warp's stores over the banks.
  auto parts = reinterpret_cast<float (*)[16][WIDTH + 1]>(shared_memory());
  UNROLLED for (int tile = 0; tile < TILES; ++tile) {
    if (tile) sync_block();
    UNROLLED for (int i = 0; i < 4 * WeightShare::SIZE; ++i) {
      int row = i % 4 / 2 * 8 + quad, own = WeightShare::dimension(2 * place + i % 2, i / 4);
      if (16 * tile + row < ROWS) parts[warp][row][own] = sums[tile][i / 4][i % 4];
    }
    sync_block();
    for (int i = thread_index(); i < min(16, ROWS - 16 * tile) * WIDTH; i += THREADS) {
      float total = 0;
      UNROLLED for (int part = 0; part < WARPS; ++part) total += parts[part][i / WIDTH][i % WIDTH];
      output[(1LL * split * ROWS + 16 * tile + i / WIDTH) * COLUMNS + column + i % WIDTH] = total;
    }
  }
}

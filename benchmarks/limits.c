// What one thread can read and compute. limits.py runs it on every core at once.

typedef float Vec __attribute__((vector_size(BYTES)));

// Four streams keep more reads in flight than one does.
float read_all(const Vec* data, long bytes) {
  const long part = bytes / BYTES / 4;
  Vec a = {0}, b = {0}, c = {0}, d = {0};
  for (long i = 0; i < part; ++i) {
    a += data[i], b += data[part + i], c += data[2 * part + i], d += data[3 * part + i];
  }
  return (a + b + c + d)[0];
}

// Twelve independent chains of multiply-adds: 6 * BYTES operations in each round.
float multiply_add(long rounds) {
  Vec sums[12], total = {0};
  for (int i = 0; i < 12; ++i) sums[i] = total + (float)i;
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < 12; ++i) sums[i] = sums[i] * 0.999f + 0.5f;
  }
  for (int i = 0; i < 12; ++i) total += sums[i];
  for (int lane = 1; lane < BYTES / 4; ++lane) total[0] += total[lane];
  return total[0];
}

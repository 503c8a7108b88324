// The GPU instructions that the kernels use. They need compute capability 8.0, and no header.
// The tests put an emulation in this file's place, to run the kernels on a CPU.

#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads) void
#define DEVICE __device__ __forceinline__

struct bfloat16 { unsigned short bits; };
struct float16 { unsigned short bits; };

DEVICE int block_index() { return blockIdx.x; }
DEVICE int thread_index() { return threadIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE float exchange(float x, int lane_mask) { return __shfl_xor_sync(~0u, x, lane_mask); }
DEVICE unsigned bits_of(float x) { return __float_as_uint(x); }
DEVICE float from_bits(unsigned x) { return __uint_as_float(x); }

DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float widened(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two floats rounded into the halves of a register. The first argument only names the type.
DEVICE unsigned rounded_pair(bfloat16, float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE unsigned rounded_pair(float16, float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE unsigned rounded_to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Starts a copy from global to shared memory. If it is not `wanted`, zeros are written instead.
template <int BYTES>
DEVICE void start_copy(void* to, const void* from, bool wanted) {
  unsigned address = __cvta_generic_to_shared(to), size = wanted ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(from), "r"(size) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 :: "r"(address), "l"(from), "r"(size), "n"(BYTES) : "memory");
  }
}

DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest `PENDING`.
template <int PENDING>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// A warp's `sums += a @ b` on the tensor cores. `a` has 16 rows and `b` 8 columns.
#define MMA(Type, shape_and_types)                                                           \
  DEVICE void mma(Type, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {  \
    asm("mma.sync.aligned." shape_and_types ".f32 "                                          \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                         \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                 \
  }

MMA(bfloat16, "m16n8k16.row.col.f32.bf16.bf16")
MMA(float16, "m16n8k16.row.col.f32.f16.f16")
MMA(float, "m16n8k8.row.col.f32.tf32.tf32")

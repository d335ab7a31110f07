// cp.async and mma.sync, for sm_80 and later.
#pragma once
#include "warp_matrices.cuh"

#ifdef __CUDACC_RTC__

// Copies all the bytes, or else reads nothing and writes zeros.
DEVICE void copy_16_bytes(SharedAddress to, const uint8* from, bool is_there) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(is_there ? 16 : 0) : "memory");
}

DEVICE void copy_4_bytes(SharedAddress to, const uint8* from, bool is_there) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(is_there ? 4 : 0) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// d[16 x 8] += a[16 x K] * b[K x 8]
template <class A, class B, class Accumulator> DEVICE void mma(Accumulator* d, const uint32 (&a)[4], uint32 b0, uint32 b1) {
#define MMA(shape, types, sum)                                                                                      \
  asm("mma.sync.aligned." shape ".row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<A, float16>) MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  else if constexpr (is_same<A, bfloat16>) MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  else if constexpr (is_same<A, float>) MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  else if constexpr (is_same<A, float8e4m3fn> && is_same<B, float8e4m3fn>) MMA("m16n8k32", "f32.e4m3.e4m3.f32", "+f");
  else if constexpr (is_same<A, float8e4m3fn>) MMA("m16n8k32", "f32.e4m3.e5m2.f32", "+f");
  else if constexpr (is_same<B, float8e4m3fn>) MMA("m16n8k32", "f32.e5m2.e4m3.f32", "+f");
  else if constexpr (is_same<A, float8e5m2>) MMA("m16n8k32", "f32.e5m2.e5m2.f32", "+f");
  else if constexpr (is_signed<A> && is_signed<B>) MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  else if constexpr (is_signed<A>) MMA("m16n8k32", "s32.s8.u8.s32", "+r");
  else if constexpr (is_signed<B>) MMA("m16n8k32", "s32.u8.s8.s32", "+r");
  else MMA("m16n8k32", "s32.u8.u8.s32", "+r");
}

#endif

// Copies the word at byte i of a chunk.
DEVICE void copy_word_of_chunk(SharedAddress to, Chunk from, int i) {
  const int whole = from.bytes & ~3;
  if (!from.odd_bytes() || i != whole) copy_4_bytes(to + i, i < whole ? from.start() + i : from.start(), i < whole);
}

DEVICE void copy_odd_bytes(SharedAddress to, Chunk from) {
  if (from.odd_bytes()) store_word(to + (from.bytes & ~3), from.odd_word());
}

// Copies a chunk. cp.async could stop inside one by itself, but compute-sanitizer would report the padding as read.
DEVICE void copy_chunk(SharedAddress to, Chunk from) {
  if (from.is_all_or_nothing()) return copy_16_bytes(to, from.start(), from.bytes != 0);
#pragma unroll
  for (int i = 0; i < 16; i += 4) copy_word_of_chunk(to, from, i);
  copy_odd_bytes(to, from);
}

struct Ampere {
  static constexpr bool COPIES_BY_ITSELF = true;

  struct Copy {
    DEVICE void start(SharedAddress to, Chunk from) { copy_chunk(to, from); }
    DEVICE void finish(SharedAddress) {}
  };

  static DEVICE void commit_copies() { ::commit_copies(); }
  template <int PENDING> static DEVICE void wait_for_copies() { ::wait_for_copies<PENDING>(); }

  template <class A, class B, class Accumulator> static DEVICE void mma(Accumulator* d, const uint32 (&a)[4], uint32 b0, uint32 b1) {
    if constexpr (sizeof(A) == 1 && is_same<Accumulator, float>) {  // the tensor cores keep only about 14 bits of float8's sums
      float sums[4] = {};
      ::mma<A, B>(sums, a, b0, b1);
#pragma unroll
      for (int i = 0; i < 4; ++i) d[i] += sums[i];
    } else {
      ::mma<A, B>(d, a, b0, b1);
    }
  }
};

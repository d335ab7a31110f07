// The instructions of warp_matrices.cuh and mma.cuh on the host device. They are slow, and serve to test those kernels without a GPU.
#pragma once
#include "shared_addresses.h"

template <int BYTES> DEVICE SharedAddress dynamic_shared_memory() { return dynamic_shared_start(); }
template <class Layout> DEVICE Layout& dynamic_shared_as() { return shared_at<Layout>(dynamic_shared_start(), 128); }

// A copy spoils its destination at once, and lands only when it is waited for. So a wait that is missing shows.
static void copy_later(uint8* to, const uint8* from, unsigned bytes, bool is_there) {
  if (is_there && uint64(from) % bytes) fail("the source of a cp.async is misaligned");
  static const uint8 zeros[16] = {};
  PendingCopies& own = state->copies[threadIdx.x];
  if (own.started - own.landed == PendingCopies::MOST) own.land_oldest();
  own.ring[own.started++ % PendingCopies::MOST] = {to, is_there ? from : zeros, bytes, own.groups};
  __builtin_memset(to, 0xff, bytes);
}

DEVICE void copy_16_bytes(SharedAddress to, const uint8* from, bool is_there) { copy_later(shared_at<uint8[16]>(to), from, 16, is_there); }
DEVICE void copy_4_bytes(SharedAddress to, const uint8* from, bool is_there) { copy_later(shared_at<uint8[4]>(to), from, 4, is_there); }
DEVICE void commit_copies() { ++state->copies[threadIdx.x].groups; }

template <int PENDING> DEVICE void wait_for_copies() {
  PendingCopies& own = state->copies[threadIdx.x];
  while (own.landed != own.started && own.ring[own.landed % PendingCopies::MOST].group + PENDING < own.groups) own.land_oldest();
}

DEVICE uint32 load_word(SharedAddress from) { return shared_at<uint32>(from); }
DEVICE void store_word(SharedAddress to, uint32 word) { shared_at<uint32>(to) = word; }
DEVICE void store_16_bytes(SharedAddress to, const uint32* words) { __builtin_memcpy(shared_at<uint8[16]>(to), words, 16); }
DEVICE uint32 to_tf32(uint32 word) { return (word << 1 < 0xff000000u ? word + 0x1000 : word) & ~0x1fffu; }

// What the threads of a warp bring to one instruction. Two take turns, so one meeting an instruction is enough.
template <class T> DEVICE T& warp_table() {
  SHARED T tables[MOST_FIBRES / 32][2];
  return tables[threadIdx.x / 32][state->warps[threadIdx.x / 32].round & 1];
}

template <bool TRANSPOSED = false> DEVICE void load_matrices(uint32 (&m)[4], SharedAddress row) {
  const unsigned thread = threadIdx.x % 32, down = thread / 4, across = thread % 4;
  auto& rows = warp_table<uint16[32][8]>();
  __builtin_memcpy(rows[thread], shared_at<uint8[16]>(row), 16);
  __syncwarp();
  for (int i = 0; i < 4; ++i)
    m[i] = TRANSPOSED ? rows[8 * i + 2 * across][down] | uint32(rows[8 * i + 2 * across + 1][down]) << 16
                      : rows[8 * i + down][2 * across] | uint32(rows[8 * i + down][2 * across + 1]) << 16;
}

template <class A, class B, class Accumulator> __attribute__((noinline)) void mma(Accumulator* d, const uint32 (&a)[4], uint32 b0, uint32 b1) {
  constexpr int PER_WORD = 4 / sizeof(A), VECTORS = 2 * PER_WORD;
  typedef Accumulator Vector __attribute__((vector_size(16)));
  struct Operands { Vector a[16][VECTORS], b[8][VECTORS]; };
  const unsigned down = threadIdx.x % 32 / 4, across = threadIdx.x % 4;
  const uint32 b[] = {b0, b1};
  Operands& all = warp_table<Operands>();
  for (int half = 0; half < 2; ++half)
    for (int e = 0; e < PER_WORD; ++e) {
      const int k = half * PER_WORD + e;  // any order along K will do, if both operands take it
      all.a[down][k][across] = decode(reinterpret_cast<const A*>(a + 2 * half)[e]);
      all.a[down + 8][k][across] = decode(reinterpret_cast<const A*>(a + 2 * half + 1)[e]);
      all.b[down][k][across] = decode(reinterpret_cast<const B*>(b + half)[e]);
    }
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    const Vector *left = all.a[down + i / 2 * 8], *right = all.b[2 * across + i % 2];
    Vector sums = {};
    for (int k = 0; k < VECTORS; ++k) sums += left[k] * right[k];
    d[i] += sums[0] + sums[1] + sums[2] + sums[3];
  }
}

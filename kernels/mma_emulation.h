// mma.cuh's instructions on the host device. They are slow, and serve to test those kernels without a GPU.
#pragma once

using SharedAddress = uint8*;

template <int BYTES> DEVICE SharedAddress dynamic_shared_memory() {
  alignas(128) SHARED uint8 memory[BYTES];
  return memory;
}

DEVICE void copy_chunk(SharedAddress to, Chunk from) {
  __builtin_memset(to, 0, 16), __builtin_memcpy(to, from.address, from.bytes);
}

DEVICE void commit_copies() {}
template <int PENDING> DEVICE void wait_for_copies() {}
DEVICE uint32 load_word(SharedAddress from) { return *reinterpret_cast<uint32*>(from); }
DEVICE void store_word(SharedAddress to, uint32 word) { *reinterpret_cast<uint32*>(to) = word; }
DEVICE uint32 to_tf32(uint32 word) { return (word << 1 < 0xff000000u ? word + 0x1000 : word) & ~0x1fffu; }

// Shows `use` what every lane of the warp has brought.
template <class T, class Use> DEVICE void with_warp(const T& own, Use use) {
  SHARED T all[1024];
  all[threadIdx.x] = own;
  __syncwarp();
  use(all + threadIdx.x / 32 * 32, threadIdx.x % 32 / 4, threadIdx.x % 4);
  __syncwarp();
}

template <bool TRANSPOSED = false> DEVICE void load_matrices(uint32 (&m)[4], SharedAddress row) {
  with_warp(row, [&](const SharedAddress* rows, int down, int across) {
    auto item = [&](int at_row, int at) { return uint32(reinterpret_cast<uint16*>(rows[at_row])[at]); };
    for (int i = 0; i < 4; ++i)
      m[i] = TRANSPOSED ? item(8 * i + 2 * across, down) | item(8 * i + 2 * across + 1, down) << 16
                        : load_word(rows[8 * i + down] + 4 * across);
  });
}

template <class A, class B, class Sum> __attribute__((noinline)) void mma(Sum* d, const uint32 (&a)[4], uint32 b0, uint32 b1) {
  constexpr int PER_WORD = 4 / sizeof(A);
  struct Words { uint32 all[6]; };
  struct Fragments { A a[4][PER_WORD]; B b[2][PER_WORD]; };
  with_warp(bit_cast<Fragments>(Words{a[0], a[1], a[2], a[3], b0, b1}), [&](const Fragments* lanes, int down, int across) {
    for (int i = 0; i < 4; ++i)
      for (int k = 0; k < 8; ++k)
        for (int e = 0; e < PER_WORD; ++e)
          d[i] += Sum(decode(lanes[4 * down + k % 4].a[i / 2 + k / 4 * 2][e])) *
                  Sum(decode(lanes[4 * (2 * across + i % 2) + k % 4].b[k / 4][e]));
  });
}

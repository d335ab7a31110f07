// What the parts of a direct convolution share: a block's place, typed shared memory, and the product on mma.sync.
#pragma once
#include "row_copies.cuh"

// A block's group of channels, its image, its tile's numbers along both axes and along N, and its first pixel.
struct TileOrigin { Index batch, image, down, across, slice, top, left; };

struct Absent {  // stands for a part that a kernel does not have
  static constexpr bool IS_THERE = false;
};

template <int COUNT, class T> DEVICE Packed<T, COUNT>& in_shared(SharedAddress at) {
#ifdef __CUDACC_RTC__
  return *static_cast<Packed<T, COUNT>*>(__cvta_shared_to_generic(at));
#else
  return shared_at<Packed<T, COUNT>>(at, alignof(Packed<T, COUNT>));
#endif
}

template <int COUNT, class T> DEVICE void store_shared(SharedAddress to, const T* values) {
  Packed<T, COUNT> packed;
  packed.fill(values);
  in_shared<COUNT, T>(to) = packed;
}

// Each warp multiplies by itself. `weights` are the rows of its columns for one tap, and slab i takes `a[i * APART]`.
template <class Tile, class A, class B, class Accumulator> struct WarpMultiplier {
  static constexpr int ALIGNMENT = 128;
  using Sums = Accumulator[Tile::SLABS][Tile::WARP_N / 2];

  static DEVICE void publish() {}
  static DEVICE void start(Sums&) {}
  static DEVICE void begin() {}
  static DEVICE void end() {}
  static DEVICE void finish(Sums&) {}

  template <int APART, int ROW_BYTES> static DEVICE void multiply(Sums& sums, const uint32 (*a)[4], SharedAddress weights, int chunk) {
#pragma unroll
    for (int j = 0; j < Tile::WARP_N / 16; ++j) {
      uint32 b[4];
      load_operand<B>(b, SwizzledRows<ROW_BYTES>{weights + 16 * j * ROW_BYTES}(row_of_b(), chunk + chunk_in_b()));
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int i = 0; i < Tile::SLABS; ++i)
          Instructions::mma<A, B>(sums[i] + 8 * j + 4 * half, a[i * APART], b[2 * half], b[2 * half + 1]);
    }
  }
};

// A direct convolution's product on wgmma, in the form of WarpMultiplier. The pixels come from registers, so a tap's
// shift needs no descriptor, and four warps share each read of the weights. Tile has the instruction, multiply().
#pragma once
#include "hopper.cuh"

template <class Tile, class A, class B, class Accumulator> struct WarpgroupMultiplier {
  static constexpr int ALIGNMENT = 1024;
  using Sums = Accumulator[Tile::SLABS][Tile::WARP_N / 2];

  static DEVICE void publish() { publish_to_wgmma(); }
  static DEVICE void meet(int team, int threads) { named_sync(1 + team, threads); }

  static DEVICE void start(Sums& sums) {
#pragma unroll
    for (int i = 0; i < Tile::SLABS; ++i) pin_registers(sums[i]);
  }

  static DEVICE void begin() { wgmma_begin(); }
  static DEVICE void end() { wgmma_commit(), wgmma_wait<1>(); }  // the next pixels are loaded while these multiply
  static DEVICE void finish(Sums& sums) { wgmma_wait<0>(), start(sums); }

  template <int APART, int ROW_BYTES> static DEVICE void multiply(Sums& sums, const uint32 (*a)[4], SharedAddress weights, int chunk) {
#pragma unroll
    for (int i = 0; i < Tile::SLABS; ++i) Tile::multiply(sums[i], a[i * APART], matrix_descriptor<ROW_BYTES>(weights + 16 * chunk), true);
  }
};

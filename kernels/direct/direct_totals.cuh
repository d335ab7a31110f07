// Each channel's total over a direct convolution's tile, as a global pool needs it. The order is fixed.
//
// Totals has identity(), combine(), and finish(), which takes one channel's total of the tile.
#pragma once

template <class Tile, class Totals> struct TileTotals {
  Totals totals;
  SharedAddress table;  // a row of Tile::N for each warp that holds the same columns as another

  template <int LANES> DEVICE void clear(float (&own)[LANES]) {
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) own[lane] = totals.identity();
  }

  template <int LANES> DEVICE void add(float (&own)[LANES], const float* values) {
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) own[lane] = totals.combine(own[lane], values[lane]);
  }

  // Threads APART apart hold the same columns. The whole warp must call this.
  template <int APART, int LANES> DEVICE void share(float (&own)[LANES], int row, int column) {
#pragma unroll
    for (int distance = APART; distance < 32; distance *= 2)
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane)
        own[lane] = totals.combine(own[lane], bit_cast<float>(__shfl_xor_sync(~0u, bit_cast<uint32>(own[lane]), distance)));
    if (threadIdx.x % 32 < APART) store_shared<LANES, float>(table + (row * Tile::N + column) * 4, own);
  }

  template <int ROWS> DEVICE void finish(const TileOrigin& at, Index columns) {
    __syncthreads();
    const Index column = at.slice * Tile::N + Index(threadIdx.x);
    if (threadIdx.x >= Tile::N || column >= columns) return;
    float total = totals.identity();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) total = totals.combine(total, in_shared<1, float>(table + (row * Tile::N + threadIdx.x) * 4)[0]);
    totals.finish(at, column, total);
  }
};

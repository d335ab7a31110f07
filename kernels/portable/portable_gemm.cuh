// A GEMM or implicit-GEMM convolution of any type, on any device. Slices of both operands pass through shared memory,
// and each thread accumulates THREAD_M rows by VECTORS vectors of the result.
//
// Tile has the constants. A and B are the operands' readers (slices.cuh), and A has depth() and first_k(): a block's
// part of K. onnxgpu/codegen/epilogue describes Epilogue.
#pragma once
#include "slices.cuh"
#include "tile_order.cuh"

template <class Tile, class A, class B, class Epilogue> struct PortableGemm {
  A left;
  B right;
  Epilogue epilogue;

  using T = typename Epilogue::Accumulator;
  static constexpr int THREAD_M = Tile::THREAD_M, VECTORS = Tile::VECTORS, LANES = Epilogue::LANES;
  static constexpr int TILE_M = SIDE * THREAD_M, TILE_N = SIDE * LANES * VECTORS, TILE_K = Tile::K;

  DEVICE void run() {
    const TileStart tile = tile_of_block<TILE_M, TILE_N, false>(epilogue);
    const Index batch = tile.batch;
    // A warp is 4 by 8 threads, in an order in which neighbours share their reads of shared memory. That halves those.
    const int warp = threadIdx.x / 32, thread = threadIdx.x % 32;
    const int own_m = (warp / 2 * 4 + thread / 16 * 2 + thread % 2) * THREAD_M, own_n = (warp % 2 * 8 + thread / 2 % 8) * LANES;
    wait_for_inputs();
    if (batch >= epilogue.batches()) return;

    alignas(16) SHARED T a_tiles[2][TILE_K][TILE_M + 4];
    alignas(16) SHARED T b_tiles[2][TILE_K][TILE_N + 4];
    Slice<T, TILE_M, A, TILE_K, true, Tile::DIVIDES_K> a;
    Slice<T, TILE_N, B, TILE_K, true, Tile::DIVIDES_K> b;
    const Index first_k = left.first_k(batch), end_k = first_k + left.depth();
    auto fetch = [&](Index k) { a.fetch(left, batch, tile.m, epilogue.rows(), k, end_k), b.fetch(right, batch, tile.n, epilogue.columns(), k, end_k); };

    T accumulators[THREAD_M][VECTORS][LANES] = {};
    fetch(first_k);
#pragma unroll 1
    for (Index k = first_k, stage = 0; k < end_k; k += TILE_K, stage ^= 1) {
      a.put(left, batch, a_tiles[stage]), b.put(right, batch, b_tiles[stage]);
      // Before the barrier, or the compiler would put the loads off until the products are nearly done.
      fetch(Tile::DIVIDES_K ? op_min(k + TILE_K, end_k - TILE_K) : k + TILE_K);
      __syncthreads();
#pragma unroll
      for (int d = 0; d < TILE_K; ++d)
#pragma unroll
        for (int i = 0; i < THREAD_M; ++i)
#pragma unroll
          for (int v = 0; v < VECTORS; ++v)
#pragma unroll
            for (int lane = 0; lane < LANES; ++lane)
              accumulators[i][v][lane] += a_tiles[stage][d][own_m + i] * b_tiles[stage][d][own_n + v * SIDE * LANES + lane];
    }

#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const Index n = tile.n + own_n + v * SIDE * LANES;
      if (n >= epilogue.columns()) continue;
      const auto columns = epilogue.fetch_columns(batch, n / LANES);
#pragma unroll
      for (int i = 0; i < THREAD_M; ++i)
        if (const Index m = tile.m + own_m + i; m < epilogue.rows())
          epilogue.finish(batch, m, n / LANES, accumulators[i][v], columns, epilogue.fetch_elements(batch, m, n / LANES));
    }
  }
};

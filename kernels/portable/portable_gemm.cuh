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
    auto put = [&](int stage) { a.put(left, batch, a_tiles[stage]), b.put(right, batch, b_tiles[stage]), __syncthreads(); };

    // Each step along K multiplies what the step before has read, so that no read of shared memory is waited for.
    T down[2][THREAD_M], across[2][VECTORS][LANES];
    auto read = [&](int stage, int d) {
#pragma unroll
      for (int i = 0; i < THREAD_M; ++i) down[d % 2][i] = a_tiles[stage][d][own_m + i];
#pragma unroll
      for (int i = 0; i < VECTORS * LANES; ++i) across[d % 2][i / LANES][i % LANES] = b_tiles[stage][d][own_n + i / LANES * SIDE * LANES + i % LANES];
    };

    T accumulators[THREAD_M][VECTORS][LANES] = {};
    fetch(first_k), put(0), read(0, 0);
    int stage = 0;
#pragma unroll 1
    for (Index k = first_k; k < end_k; k += TILE_K) {
      fetch(Tile::DIVIDES_K ? op_min(k + TILE_K, end_k - TILE_K) : k + TILE_K);
#ifdef __CUDACC_RTC__
      __syncwarp();  // or the compiler would put the loads off until the products are nearly done
#endif
#pragma unroll
      for (int d = 0; d < TILE_K; ++d) {
        if (d == TILE_K - 1) put(stage ^= 1);
        read(stage, (d + 1) % TILE_K);
        // Back and forth, so that each product shares an operand with the one before and reads fewer registers.
#pragma unroll
        for (int i = 0; i < THREAD_M; ++i)
#pragma unroll
          for (int turn = 0; turn < VECTORS * LANES; ++turn) {
            const int j = i % 2 ? VECTORS * LANES - 1 - turn : turn;
            accumulators[i][j / LANES][j % LANES] += down[d % 2][i] * across[d % 2][j / LANES][j % LANES];
          }
      }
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

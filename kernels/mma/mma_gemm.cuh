// A GEMM or implicit-GEMM convolution on mma.sync. All threads copy tiles of both operands into a ring of stages in
// shared memory, STAGES - 1 steps along K ahead, and each warp multiplies its own part of the tile. In a small tile,
// WARPS_K warps share a part: they take turns within each step, and at the end add up their sums in a fixed order.
//
// Tile has the constants. Operands has the element types A and B, steps(), first_step(), stored_columns(), chunk_of_a()
// and either chunk_of_b() or encoded weights(), which the threads decode instead. onnxgpu/codegen/epilogue describes
// Epilogue.
#pragma once
#include "quads.cuh"
#include "row_copies.cuh"
#include "tile_decoder.cuh"
#include "tile_order.cuh"
#include "unaligned_rows.cuh"

template <class Tile, class Operands, class Epilogue> struct MmaGemm {
  Operands operands;
  Epilogue epilogue;

  using A = typename Operands::A;
  using B = typename Operands::B;
  using Accumulator = typename Epilogue::Accumulator;
  using Rows = SwizzledRows<Tile::K_BYTES>;
  static constexpr int THREADS = Tile::THREADS, STAGES = Tile::STAGES, K_BYTES = Tile::K_BYTES, LANES = Epilogue::LANES;
  static constexpr int WARP_M = Tile::WARP_M, WARP_N = Tile::WARP_N, TILE_M = Tile::WARPS_M * WARP_M, TILE_N = Tile::WARPS_N * WARP_N;
  static constexpr int PARTS = Tile::WARPS_M * Tile::WARPS_N, WARPS_K = Tile::WARPS_K, CHUNKS = K_BYTES / 16, TURNS = CHUNKS / 2 / WARPS_K;
  static constexpr int A_BYTES = TILE_M * K_BYTES, STAGE_BYTES = A_BYTES + TILE_N * K_BYTES;
  static constexpr int OWN_ROWS = WARP_M / 8, BANDS = LANES == 1 ? 1 : WARP_N / (4 * LANES);
  static constexpr bool IS_ENCODED = !is_same<typename Operands::Weights, void>;
  static_assert(Instructions::COPIES_BY_ITSELF || STAGES == 2, "one step waits in registers");

  using Sums = Accumulator[WARP_M / 16][WARP_N / 2];

  // What a warp multiplies in one turn. The next turn's are loaded meanwhile.
  struct Fragments {
    uint32 a[WARP_M / 16][4], b[WARP_N / 16][4];

    DEVICE void load(SharedAddress stage, int warp_m, int warp_n, int chunk) {
#pragma unroll
      for (int i = 0; i < WARP_M / 16; ++i) load_operand<A>(a[i], Rows{stage}(warp_m + 16 * i + row_of_a(), chunk + chunk_in_a()));
#pragma unroll
      for (int j = 0; j < WARP_N / 16; ++j) load_operand<B>(b[j], Rows{stage + A_BYTES}(warp_n + 16 * j + row_of_b(), chunk + chunk_in_b()));
    }

    DEVICE void multiply(Sums& sums) const {
#pragma unroll
      for (int j = 0; j < WARP_N / 8; ++j)
#pragma unroll
        for (int i = 0; i < WARP_M / 16; ++i) Instructions::mma<A, B>(sums[i] + 4 * j, a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  };

  // A thread's rows and vectors of the result. Those past the end repeat others for loading, and are not stored.
  struct Place {
    Epilogue epilogue;
    Index batch, m, n;

    DEVICE Index row(int own_row) { return m + 8 * own_row + Index(threadIdx.x % 32 / 4); }
    DEVICE Index vector(int band) { return n / LANES + 4 * band + Index(threadIdx.x % 4); }
    DEVICE bool has(int band) { return vector(band) * LANES < epilogue.columns(); }
    DEVICE auto fetch_columns(int band) { return epilogue.fetch_columns(batch, has(band) ? vector(band) : 0); }

    DEVICE Index live_row(int own_row) { return op_min<Index>(row(own_row), epilogue.rows() - 1); }
    DEVICE auto fetch_elements(int band, int own_row) { return epilogue.fetch_elements(batch, live_row(own_row), has(band) ? vector(band) : 0); }

    DEVICE void fetch_rows(EpilogueRow<Epilogue> (&rows)[OWN_ROWS]) {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) rows[r].fetch(epilogue, batch, row(r));
    }

    DEVICE void sum_rows(EpilogueRow<Epilogue> (&rows)[OWN_ROWS]) {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) {
        if (!Tile::FETCHES_ROWS_EARLY) rows[r].fetch(epilogue, batch, row(r));
        rows[r].sum(epilogue, batch, row(r));
      }
    }
  };

  // The first warp of each part takes over the others' sums, through the memory that held the ring.
  static DEVICE void add_up_warps(Sums& sums, SharedAddress memory, int warp_k) {
    constexpr int COUNT = WARP_M * WARP_N / 32;
    auto slot = [&](int from, int i) { return memory + (((from - 1) * COUNT + i) * 32 * PARTS + threadIdx.x % (32 * PARTS)) * 4; };
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT && warp_k > 0; ++i) store_word(slot(warp_k, i), bit_cast<uint32>(sums[i / (WARP_N / 2)][i % (WARP_N / 2)]));
    __syncthreads();
#pragma unroll
    for (int from = 1; from < WARPS_K && warp_k == 0; ++from)
#pragma unroll
      for (int i = 0; i < COUNT; ++i) sums[i / (WARP_N / 2)][i % (WARP_N / 2)] += bit_cast<Accumulator>(load_word(slot(from, i)));
  }

  DEVICE void run() {
    const TileStart tile = tile_of_block<TILE_M, TILE_N, Tile::M_RUNS_FIRST>(epilogue);
    const Index batch = tile.batch, m0 = tile.m, n0 = tile.n;
    if (batch >= epilogue.batches()) return wait_for_inputs();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so that the compiler knows it is the same in all threads
    const int warp_k = WARPS_K > 1 ? warp / PARTS : 0, warp_m = warp % PARTS / Tile::WARPS_N * WARP_M, warp_n = warp % Tile::WARPS_N * WARP_N;
    const Index steps = operands.steps(), first_step = operands.first_step(batch);
    const SharedAddress ring = dynamic_shared_memory<Tile::SHARED_BYTES>();

    // Rows past the end repeat the last one, and their results are dropped. Steps past the end copy zeros, which spares
    // the main loop a branch.
    RowCopies<TILE_M, CHUNKS, THREADS> a;
    RowCopies<IS_ENCODED ? 1 : TILE_N, CHUNKS, THREADS> b;
    TileDecoder<typename Operands::Weights, TILE_N, THREADS / 32> decoder;
    auto start_a = [&](Index step, SharedAddress stage) {
      a.start(Rows{stage}, [&](int row, int chunk) {
        const Index m = op_min<Index>(m0 + row, epilogue.rows() - 1);
        return operands.chunk_of_a(batch, m, first_step + op_min<Index>(step, steps - 1), chunk).only_if(step < steps);
      });
    };
    auto start_b = [&](Index step, SharedAddress stage) {
      if constexpr (!IS_ENCODED) {
        b.start(Rows{stage + A_BYTES}, [&](int row, int chunk) {
          const Index n = op_min<Index>(n0 + row, operands.stored_columns() - 1);
          return operands.chunk_of_b(batch, n, first_step + op_min<Index>(step, steps - 1), chunk).only_if(step < steps);
        });
      } else if (step < steps) {  // steps come in order, so each fetches the next one's codes
        if (step == 0) decoder.fetch(operands.weights(), n0, operands.stored_columns(), first_step);
        decoder.put(first_step + step, [&](int offset, const uint32* words) { store_16_bytes(stage + A_BYTES + offset, words); });
        if (step + 1 < steps) decoder.fetch(operands.weights(), n0, operands.stored_columns(), first_step + step + 1);
      }
    };
    auto finish_copies = [&](SharedAddress stage) {
      a.finish(Rows{stage});
      if constexpr (!IS_ENCODED) b.finish(Rows{stage + A_BYTES});
    };
    if (!Operands::B_IS_CONSTANT) wait_for_inputs();
    for (int step = 0; step < STAGES - 1; ++step) start_b(step, ring + step * STAGE_BYTES);
    // The rest of the weights set out for L2 at once, as the ring is too short to hide the latency of memory.
    if constexpr (Tile::PREFETCHES && Operands::B_IS_CONSTANT && !IS_ENCODED)
#pragma unroll 1
      for (Index i = (STAGES - 1) * TILE_N + threadIdx.x; m0 == 0 && i < steps * TILE_N; i += THREADS)
        prefetch_to_l2(operands.chunk_of_b(batch, op_min<Index>(n0 + i % TILE_N, operands.stored_columns() - 1), first_step + i / TILE_N, 0).start());
    if (Operands::B_IS_CONSTANT) wait_for_inputs();
    for (int step = 0; step < STAGES - 1; ++step) start_a(step, ring + step * STAGE_BYTES), Instructions::commit_copies();

    Place place = {epilogue, batch, m0 + warp_m, n0 + warp_n};
    typename Epilogue::ColumnValues columns[BANDS];
    typename Epilogue::ElementValues elements[BANDS][OWN_ROWS];
#pragma unroll
    for (int band = 0; band < BANDS && Tile::FETCHES_EARLY && warp_k == 0; ++band) {
      columns[band] = place.fetch_columns(band);
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) elements[band][r] = place.fetch_elements(band, r);
    }
    EpilogueRow<Epilogue> rows[OWN_ROWS];
    if (Tile::FETCHES_ROWS_EARLY && warp_k == 0) place.fetch_rows(rows);

    finish_copies(ring);
    Instructions::wait_for_copies<STAGES - 2>();
    __syncthreads();
    Sums sums = {};
    Fragments fragments;
    fragments.load(ring, warp_m, warp_n, 2 * warp_k);
    SharedAddress stage = ring, free_stage = ring + (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (Index step = 0; step < steps; ++step) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        constexpr int TURN_OF_B = STAGES > 2 && TURNS > 2;  // with time to spare, the copies are spread
        Fragments next;
        if (turn + 1 < TURNS) next.load(stage, warp_m, warp_n, 2 * (warp_k + (turn + 1) * WARPS_K));
        if (turn == 0 && Tile::REFILLS) start_a(step + STAGES - 1, free_stage);
        if (turn == TURN_OF_B && Tile::REFILLS) start_b(step + STAGES - 1, free_stage);
        if (turn == TURN_OF_B) Instructions::commit_copies();
        if (turn + 1 == TURNS) {
          if (Tile::REFILLS) finish_copies(free_stage);
          Instructions::wait_for_copies<STAGES - 2>();
          __syncthreads();
          free_stage = stage, stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
          if (Tile::REFILLS || step + 1 < steps) next.load(stage, warp_m, warp_n, 2 * warp_k);
        }
        fragments.multiply(sums);
        fragments = next;
      }
    }
    Instructions::wait_for_copies<0>();
    if constexpr (WARPS_K > 1) add_up_warps(sums, ring, warp_k);
    if (warp_k > 0) return;

    if constexpr (LANES == 1) {
#pragma unroll
      for (int i = 0; i < WARP_M / 16; ++i) finish_unaligned_rows<PARTS, WARP_N>(epilogue, batch, place.m + 16 * i, place.n, sums[i]);
      return;
    }

    place.sum_rows(rows);
    constexpr int IN_FLIGHT = OWN_ROWS % 4 == 0 ? 4 : OWN_ROWS;  // rows whose reads start together
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      if (!Tile::FETCHES_EARLY) columns[band] = place.fetch_columns(band);
#pragma unroll
      for (int first = 0; first < OWN_ROWS; first += IN_FLIGHT) {
#pragma unroll
        for (int r = first; r < first + IN_FLIGHT && !Tile::FETCHES_EARLY; ++r) elements[band][r] = place.fetch_elements(band, r);
#pragma unroll
        for (int r = first; r < first + IN_FLIGHT; ++r) {
          Accumulator values[LANES];
          take_vector<Operands::B_IS_PACKED>(values, sums[r / 2], r % 2, band);
          const bool is_live = place.has(band) && place.row(r) < epilogue.rows();
          rows[r].finish(epilogue, is_live, batch, place.row(r), place.vector(band), values, columns[band], elements[band][r]);
        }
      }
    }
  }
};

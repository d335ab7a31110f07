// A GEMM or implicit-GEMM convolution on Hopper's wgmma. One producer thread fills a ring of stages in shared memory by
// TMA, and WARPGROUPS consumer warpgroups multiply them. Blocks are persistent: each takes every n-th tile.
//
//   PING_PONG  each warpgroup has tiles of its own, so that one's epilogue overlaps the other's main loop
//   SPLIT_K    that many blocks of a cluster share out the K of one tile, and each finishes a part of the tile
//   MULTICAST  two blocks of a cluster take adjacent tiles along M, and each copies half of B to both
//
// The tensor cores keep only about 14 bits of a sum of float8 products. So they sum runs of RUN_STEPS steps, and the runs
// are added in float32. Each run but the first is summed a piece at a time, as registers hold only one more piece.
//
// Tile has the constants and the instruction, multiply(). Operands has steps(), the number of steps along K, the tensor
// maps, and copy_a(), copy_b() and prefetch_b(). onnxgpu/codegen/epilogue describes Epilogue.
#pragma once
#include "quads.cuh"
#include "unaligned_rows.cuh"

template <class Tile, class Operands, class Epilogue> struct WgmmaGemm {
  Operands operands;
  Epilogue epilogue;

  static constexpr bool PING_PONG = Tile::PING_PONG, MULTICAST = Tile::MULTICAST;
  static constexpr int WARPGROUPS = Tile::WARPGROUPS, SLABS = Tile::SLABS, SPLIT_K = Tile::SPLIT_K, STAGES = Tile::STAGES;
  static constexpr int K_BYTES = Tile::K_BYTES, LANES = Epilogue::LANES;
  static constexpr int CLUSTER = MULTICAST ? 2 : SPLIT_K, CONSUMERS = 128 * WARPGROUPS;
  static constexpr int WARPGROUP_M = 64 * SLABS, TILE_M = PING_PONG ? WARPGROUP_M : WARPGROUP_M * WARPGROUPS, TILE_N = Tile::N;
  static constexpr int A_BYTES = TILE_M * K_BYTES, STAGE_BYTES = A_BYTES + TILE_N * K_BYTES;
  static constexpr int BANDS = TILE_N / (4 * LANES), OWN_ROWS = 2 * SLABS;  // a thread holds one vector in each of both
  static constexpr bool SHIFTS_REGISTERS = Tile::THREADS == 384;            // from the producer's warpgroup to the others

  static constexpr int PIECE_N = Tile::PIECE_N, PIECES_N = TILE_N / PIECE_N;  // a piece is the result of one instruction
  static_assert(TILE_N % (4 * LANES) == 0);

  using Accumulator = typename Epilogue::Accumulator;
  using Accumulators = Accumulator[SLABS][TILE_N / 2];
  using ColumnValues = typename Epilogue::ColumnValues;
  using ElementValues = typename Epilogue::ElementValues;

  struct Barriers { uint64 full[STAGES], empty[STAGES], turn[2], partials; };

  static DEVICE uint32 barriers_address() {
    SHARED Barriers barriers;
    return shared_address(&barriers);
  }

  struct Origin { Index batch, m, n; };  // of a tile

  // Which tile a block takes in each round. Consecutive tiles run down STRIPE tiles along M before they move along N,
  // so that those in flight share their operands in L2.
  struct Schedule {
    Unsigned<Index> down, across, count;

    DEVICE Schedule(Epilogue result)
        : down((result.rows() - 1) / (TILE_M << MULTICAST) + 1), across((result.columns() - 1) / TILE_N + 1), count(down * across * result.batches()) {}

    DEVICE Unsigned<Index> number(int round) const { return blockIdx.x / CLUSTER + Unsigned<Index>(round) * (gridDim.x / CLUSTER); }
    DEVICE bool has(int round) const { return number(round) < count && (SPLIT_K == 1 || round == 0); }

    DEVICE Origin tile(int round) const {
      constexpr int STRIPE = Tile::STRIPE;
      const auto batch = Operands::IS_BATCHED ? number(round) / (down * across) : 0, within = number(round) - batch * down * across;
      const auto top = within / (STRIPE * across) * STRIPE, rest = within - top * across;
      const auto height = STRIPE == 1 || down - top >= STRIPE ? STRIPE : down - top;
      const auto row = ((top + rest % height) << MULTICAST) + (MULTICAST ? cluster_rank() : 0);
      return {Index(batch), Index(row * TILE_M), Index(rest / height * TILE_N)};
    }
  };

  // The addresses of the ring and its barriers, and this block's range of steps along K.
  struct Pipeline {
    uint32 ring, barriers;
    int first_step, steps;

    DEVICE uint32 stage(uint32 i) const { return ring + i * STAGE_BYTES; }
    DEVICE uint32 full(uint32 i) const { return barriers + 8 * i; }
    DEVICE uint32 empty(uint32 i) const { return barriers + 8 * (STAGES + i); }
    DEVICE uint32 turn(int warpgroup) const { return barriers + 8 * (2 * STAGES + warpgroup); }
    DEVICE uint32 partials_arrived() const { return turn(2); }
    DEVICE uint32 partials() const { return stage(STAGES); }
  };

  // A position in the ring, with the phase that its barriers are in.
  struct Cursor {
    uint32 stage, phase;
    DEVICE Cursor(uint32 position) : stage(position % STAGES), phase(position / STAGES & 1) {}
    DEVICE void advance() {
      if (++stage == STAGES) stage = 0, phase ^= 1;
    }
  };

  DEVICE void produce(const Schedule& schedule, const Pipeline& pipe) {
    const TensorMap *a = operands.map_of_a(), *b = operands.map_of_b();
    auto start_stage = [&](const Origin& tile, uint32 stage, int step) {
      arrive_expecting(pipe.full(stage), STAGE_BYTES);
      operands.copy_b(b, {pipe.stage(stage) + A_BYTES, pipe.full(stage)}, tile.batch, tile.n, pipe.first_step + step);
    };

    // Constant weights are fetched while the kernels before this one still run.
    int started = 0;
    if (Operands::B_IS_CONSTANT && schedule.has(0)) {
      const Origin tile = schedule.tile(0);
      for (; started < STAGES && started < pipe.steps; ++started) start_stage(tile, started, started);
      if (tile.m < TILE_M << MULTICAST)
        for (int step = STAGES; step < pipe.steps; ++step) operands.prefetch_b(b, {}, tile.batch, tile.n, pipe.first_step + step);
    }
    wait_for_inputs();

    Cursor at(0);
    for (int round = 0; schedule.has(round); ++round, started = 0) {
      const Origin tile = schedule.tile(round);
      const Index m = MULTICAST && tile.m >= epilogue.rows() ? 0 : tile.m;  // an im2col copy must start inside the images
#pragma unroll 1
      for (int step = 0; step < pipe.steps; ++step, at.advance()) {
        if (step >= started) wait_phase(pipe.empty(at.stage), at.phase ^ 1), start_stage(tile, at.stage, step);
        operands.copy_a(a, {pipe.stage(at.stage), pipe.full(at.stage)}, tile.batch, m, pipe.first_step + step);
      }
    }
  }

  // Sums PIECES pieces, from piece `first` on, over `steps` steps from `at`. The pass that has the first piece waits for
  // the stages, and the one that has the last releases them, and passes the turn on if the tile `ends` with these steps.
  template <int PIECES>
  static DEVICE Cursor multiply(Accumulator* sums, int first, const Pipeline& pipe, int warpgroup, Cursor at, int steps, bool ends) {
    constexpr bool B_IS_N_MAJOR = Operands::B_IS_N_MAJOR;
    const bool is_last_pass = first + PIECES == SLABS * PIECES_N;
    auto release = [&](uint32 stage) {
      if (!is_last_pass || (SPLIT_K > 1 && pipe.steps <= STAGES)) return;
      if (MULTICAST) {
        if (threadIdx.x % 32 < 2) arrive_in_peer(pipe.empty(stage), threadIdx.x % 32);
      } else if (threadIdx.x % 32 == 0) {
        arrive(pipe.empty(stage));
      }
    };
    uint32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      const uint64 a = matrix_descriptor<K_BYTES>(pipe.stage(at.stage) + (PING_PONG ? 0 : warpgroup * WARPGROUP_M * K_BYTES));
      const uint64 b = B_IS_N_MAJOR ? matrix_descriptor<128>(pipe.stage(at.stage) + A_BYTES, 64 * K_BYTES)
                                    : matrix_descriptor<K_BYTES>(pipe.stage(at.stage) + A_BYTES);
      if (first == 0) wait_phase(pipe.full(at.stage), at.phase);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < K_BYTES / 32; ++k)
#pragma unroll
        for (int i = 0; i < PIECES; ++i) {
          const int m = (first + i) / PIECES_N * 64, n = (first + i) % PIECES_N * PIECE_N;
          Tile::multiply(sums + i * PIECE_N / 2, a + (m * K_BYTES + 32 * k) / 16, b + n * K_BYTES / 16 + (B_IS_N_MAJOR ? 128 : 2) * k,
                         step > 0 || k > 0);
        }
      wgmma_commit();
      if (is_last_pass) wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = at.stage;
    }
    if (PING_PONG && is_last_pass && ends && threadIdx.x % 32 == 0) arrive(pipe.turn(warpgroup ^ 1));
    wgmma_wait<0>();
    release(previous);
    pin_registers(*reinterpret_cast<Accumulator(*)[PIECES * PIECE_N / 2]>(sums));
    return at;
  }

  static DEVICE void main_loop(Accumulators& accumulators, const Pipeline& pipe, int warpgroup, int round) {
    constexpr int RUN_STEPS = Tile::RUN_STEPS, PIECES = SLABS * PIECES_N;
    static_assert(RUN_STEPS <= STAGES || PIECES == 1);
    Accumulator* totals = accumulators[0];
    if (PING_PONG) wait_phase(pipe.turn(warpgroup), (round / 2 & 1) ^ warpgroup ^ 1);
    const int first_steps = RUN_STEPS == 1 ? 1 : RUN_STEPS ? (pipe.steps - 1) % RUN_STEPS + 1 : pipe.steps;
    Cursor at = multiply<PIECES>(totals, 0, pipe, warpgroup, Cursor(uint32(round) * pipe.steps), first_steps, first_steps == pipe.steps);
    if constexpr (RUN_STEPS > 0) {
#pragma unroll 1
      for (int left = pipe.steps - first_steps; left > 0; left -= RUN_STEPS) {
        const Cursor start = at;
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
          Accumulator sums[PIECE_N / 2];
          at = multiply<1>(sums, piece, pipe, warpgroup, start, RUN_STEPS, left == RUN_STEPS);
#pragma unroll
          for (int i = 0; i < PIECE_N / 2; ++i) totals[piece * PIECE_N / 2 + i] += sums[i];
        }
      }
    }
  }

  // Where a consumer thread's accumulators lie in the tile: the row, and the number of the vector of LANES columns.
  static DEVICE int row_of(int thread, int own_row) {
    return (PING_PONG ? 0 : thread / 128 * WARPGROUP_M) + own_row / 2 * 64 + thread % 128 / 32 * 16 + own_row % 2 * 8 + thread % 32 / 4;
  }

  static DEVICE int vector_of(int thread, int band) { return 4 * band + thread % 4; }

  // What the epilogue reads is fetched AHEAD bands before its use, and the first EARLY bands before the main loop.
  // With HOLDS_ELEMENTS that goes for the columns' values, and all the others are fetched before the main loop.
  DEVICE void compute_tile(const Pipeline& pipe, const Origin& tile, int warpgroup, int round) {
    constexpr int AHEAD = Tile::AHEAD, EARLY = Tile::EARLY, HELD = Tile::HOLDS_ELEMENTS ? BANDS : AHEAD;
    ColumnValues columns[AHEAD];
    ElementValues elements[HELD][OWN_ROWS];
    auto row = [&](int own_row) { return tile.m + row_of(threadIdx.x, own_row); };
    auto vector = [&](int band) { return tile.n / LANES + vector_of(threadIdx.x, band); };
    auto has_row = [&](int own_row) { return Tile::DIVIDES_M || row(own_row) < epilogue.rows(); };
    auto has_band = [&](int band) { return Tile::DIVIDES_N || vector(band) * LANES < epilogue.columns(); };
    auto fetch_elements = [&](int band) {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r)
        elements[band % HELD][r] = epilogue.fetch_elements(tile.batch, has_row(r) ? row(r) : 0, has_band(band) ? vector(band) : 0);
    };
    auto fetch = [&](int band) {
      columns[band % AHEAD] = epilogue.fetch_columns(tile.batch, has_band(band) ? vector(band) : 0);
      if (!Tile::HOLDS_ELEMENTS) fetch_elements(band);
    };
    EpilogueRow<Epilogue> rows[OWN_ROWS];
    auto sum_rows = [&] {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) rows[r].sum(epilogue, tile.batch, row(r));
    };
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) rows[r].fetch(epilogue, tile.batch, row(r));
#pragma unroll
    for (int band = 0; band < EARLY; ++band) fetch(band);
#pragma unroll
    for (int band = 0; band < BANDS * Tile::HOLDS_ELEMENTS; ++band) fetch_elements(band);
    if (!Tile::SUMS_LATE) sum_rows();

    Accumulators accumulators;
    main_loop(accumulators, pipe, warpgroup, round);

    if (Tile::SUMS_LATE) sum_rows();
#pragma unroll
    for (int band = EARLY; band < AHEAD; ++band) fetch(band);
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) {
        Accumulator values[LANES];
        take_vector<Operands::B_IS_PACKED>(values, accumulators[r / 2], r % 2, band);
        rows[r].finish(epilogue, has_band(band) && has_row(r), tile.batch, row(r), vector(band), values, columns[band % AHEAD], elements[band % HELD][r]);
      }
      if (band + AHEAD < BANDS) fetch(band + AHEAD);
    }
  }

  DEVICE void compute_unaligned_tile(const Pipeline& pipe, const Origin& tile, int warpgroup, int round) {
    Accumulators accumulators;
    main_loop(accumulators, pipe, warpgroup, round);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      finish_unaligned_rows<4 * WARPGROUPS, TILE_N>(epilogue, tile.batch, tile.m + row_of(threadIdx.x / 32 * 32, 2 * slab), tile.n, accumulators[slab]);
  }

  // The tile's vectors are numbered by band, own row and thread, and each block of the cluster owns a run of them.
  // Every block sends its partial sums to their owners, which add them in a fixed order.
  DEVICE void compute_split_k_tile(const Pipeline& pipe, const Origin& tile, int warpgroup) {
    constexpr int OWNED_VECTORS = BANDS * OWN_ROWS * CONSUMERS / SPLIT_K, PLANE_BYTES = 16 * OWNED_VECTORS;
    constexpr int PER_THREAD = (OWNED_VECTORS + CONSUMERS - 1) / CONSUMERS;
    const uint32 rank = cluster_rank();
    Index rows[PER_THREAD], vectors[PER_THREAD];
    bool is_live[PER_THREAD];
    ColumnValues columns[PER_THREAD];
    ElementValues elements[PER_THREAD];
    EpilogueRow<Epilogue> own_rows[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const uint32 slot = threadIdx.x + i * CONSUMERS, number = rank * OWNED_VECTORS + slot, piece = number / CONSUMERS;
      rows[i] = tile.m + row_of(number % CONSUMERS, piece % OWN_ROWS);
      vectors[i] = tile.n / LANES + vector_of(number, piece / OWN_ROWS);
      is_live[i] = slot < OWNED_VECTORS && rows[i] < epilogue.rows() && vectors[i] * LANES < epilogue.columns();
      columns[i] = epilogue.fetch_columns(tile.batch, is_live[i] ? vectors[i] : 0);
      elements[i] = epilogue.fetch_elements(tile.batch, is_live[i] ? rows[i] : 0, is_live[i] ? vectors[i] : 0);
      own_rows[i].fetch(epilogue, tile.batch, rows[i]);
    }
    auto sum_rows = [&] {
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i) own_rows[i].sum(epilogue, tile.batch, rows[i]);
    };
    if (!Tile::SUMS_LATE) sum_rows();

    Accumulators accumulators;
    main_loop(accumulators, pipe, warpgroup, 0);

#pragma unroll
    for (int piece = 0; piece < BANDS * OWN_ROWS; ++piece) {
      const uint32 number = piece * CONSUMERS + threadIdx.x, owner = number / OWNED_VECTORS;
      const uint32 to = in_peer(pipe.partials() + rank * (LANES / 4) * PLANE_BYTES + number % OWNED_VECTORS * 16, owner);
      Accumulator values[LANES];
      take_vector<Operands::B_IS_PACKED>(values, accumulators[piece % OWN_ROWS / 2], piece % 2, piece / OWN_ROWS);
#pragma unroll
      for (int plane = 0; plane < LANES / 4; ++plane)
        send_to_peer(to + plane * PLANE_BYTES, in_peer(pipe.partials_arrived(), owner), values + 4 * plane);
    }
    if (Tile::SUMS_LATE) sum_rows();
    wait_phase(pipe.partials_arrived(), 0);

#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      if (Epilogue::USES_QUADS ? threadIdx.x + i * CONSUMERS >= OWNED_VECTORS : !is_live[i]) continue;
      Accumulator values[LANES] = {};
#pragma unroll
      for (int plane = 0; plane < SPLIT_K * LANES / 4; ++plane)
        add_from_shared(values + plane % (LANES / 4) * 4, pipe.partials() + plane * PLANE_BYTES + (threadIdx.x + i * CONSUMERS) * 16);
      own_rows[i].finish(epilogue, is_live[i], tile.batch, rows[i], vectors[i], values, columns[i], elements[i]);
    }
  }

  DEVICE void run() {
    const Schedule schedule(epilogue);
    const int rank = SPLIT_K > 1 ? cluster_rank() : 0, first_step = rank * operands.steps() / SPLIT_K;
    const Pipeline pipe = {aligned_shared_memory(), barriers_address(), first_step,
                           int((rank + 1) * operands.steps() / SPLIT_K) - first_step};
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

    if (warp == 0 && is_elected()) {
      for (int i = 0; i < STAGES; ++i)
        barrier_init(pipe.full(i), 1), barrier_init(pipe.empty(i), (PING_PONG ? 4 : 4 * WARPGROUPS) << MULTICAST);
      if (PING_PONG) barrier_init(pipe.turn(0), 4), barrier_init(pipe.turn(1), 4);
      if (SPLIT_K > 1) barrier_init(pipe.partials_arrived(), 1);
      publish_barriers();
    }
    __syncthreads();
    // After the barrier, because the whole warp executes an init, and racecheck would see two threads race.
    if (SPLIT_K > 1 && threadIdx.x == 0) arrive_expecting(pipe.partials_arrived(), TILE_M * TILE_N * 4);
    if (CLUSTER > 1) cluster_sync();

    if (warp >= 4 * WARPGROUPS) {
      if (SHIFTS_REGISTERS) give_up_registers<40>();
      if (warp == 4 * WARPGROUPS && is_elected()) produce(schedule, pipe);
      __syncwarp();
      if (MULTICAST) cluster_sync();  // no block leaves while its peer may still arrive at its barriers
    } else {
      if (SHIFTS_REGISTERS) claim_registers<232>();
      const int warpgroup = warp / 4;
      wait_for_inputs();
      if constexpr (SPLIT_K > 1) {
        if (schedule.has(0)) compute_split_k_tile(pipe, schedule.tile(0), warpgroup);
      } else {
        for (int round = PING_PONG ? warpgroup : 0; schedule.has(round); round += 1 + PING_PONG) {
          if constexpr (LANES == 1) compute_unaligned_tile(pipe, schedule.tile(round), warpgroup, round);
          else compute_tile(pipe, schedule.tile(round), warpgroup, round);
        }
      }
      if (MULTICAST) cluster_sync();
    }
  }
};

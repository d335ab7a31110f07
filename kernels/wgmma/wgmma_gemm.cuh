// A GEMM or implicit-GEMM convolution on Hopper's wgmma. One producer thread fills a ring of stages in shared memory by
// TMA, and WARPGROUPS consumer warpgroups multiply them.
//
//   PERSISTENT each block takes every n-th tile, and otherwise only one
//   PING_PONG  each warpgroup has tiles of its own, so that one's epilogue overlaps the other's main loop
//   SPLIT_K    that many blocks of a cluster share out the K of one tile, and each finishes a part of the tile
//   KEEPS_B    each stage always holds the same part of B, which is therefore copied only once
//   MULTICAST  two blocks of a cluster take adjacent tiles along M, and each copies half of B to both
//
// The tensor cores keep only about 14 bits of a sum of float8 products. So they sum runs of RUN_STEPS steps, and the runs
// are added in float32. Each run but the first is summed a piece at a time, as registers hold only one more piece.
//
// Tile has the constants and the instruction, multiply(). Operands has steps(), the number of steps along K, the tensor
// maps, copy_a(), copy_b(), prefetch_b() and next_weights(). onnxgpu/codegen/epilogue describes Epilogue.
#pragma once
#include "quads.cuh"
#include "unaligned_rows.cuh"

template <class Tile, class Operands, class Epilogue> struct WgmmaGemm {
  Operands operands;
  Epilogue epilogue;

  static constexpr bool PING_PONG = Tile::PING_PONG, MULTICAST = Tile::MULTICAST, PERSISTENT = Tile::PERSISTENT;
  static constexpr int WARPGROUPS = Tile::WARPGROUPS, SLABS = Tile::SLABS, SPLIT_K = Tile::SPLIT_K, STAGES = Tile::STAGES;
  static constexpr int K_BYTES = Tile::K_BYTES, LANES = Epilogue::LANES;
  static constexpr int CLUSTER = MULTICAST ? 2 : SPLIT_K, CONSUMERS = 128 * WARPGROUPS;
  static constexpr int WARPGROUP_M = 64 * SLABS, TILE_M = PING_PONG ? WARPGROUP_M : WARPGROUP_M * WARPGROUPS, TILE_N = Tile::N;
  static constexpr int A_BYTES = TILE_M * K_BYTES, STAGE_BYTES = A_BYTES + TILE_N * K_BYTES;
  static constexpr int BANDS = TILE_N / (4 * LANES), OWN_ROWS = 2 * SLABS;  // a thread holds one vector in each of both
  static constexpr bool SHIFTS_REGISTERS = Tile::THREADS >= 384;            // from the producer's warpgroup to the others
  // The consumers of a single tile fetch constants, such as a bias, while the kernels before this one still run.
  static constexpr bool WAITS_LATE = !PERSISTENT && LANES > 1 && Epilogue::HAS_CONSTANT_COLUMNS;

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
    DEVICE bool has(int round) const { return (PERSISTENT || round == 0) && number(round) < count; }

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

  // Each block brings its share of the next product's weights into L2.
  DEVICE void prefetch_next_weights() {
    const NextWeights next = operands.next_weights();
    const uint32 bytes = next.bytes, share = (bytes / gridDim.x / 128 + 1) * 128, first = blockIdx.x * share;
    if (first < bytes) prefetch_bytes(next.start + first, op_min(share, bytes - first));
  }

  DEVICE void produce(const Schedule& schedule, const Pipeline& pipe) {
    const TensorMap *a = operands.map_of_a(), *b = operands.map_of_b();
    auto start_stage = [&](const Origin& tile, uint32 stage, int step) {
      arrive_expecting(pipe.full(stage), STAGE_BYTES);
      operands.copy_b(b, {pipe.stage(stage) + A_BYTES, pipe.full(stage)}, tile.batch, tile.n, pipe.first_step + step);
    };

    // Constant weights are fetched while the kernels before this one still run, and then A joins them without a pause.
    if (!schedule.has(0)) return wait_then_let_successor_start();
    Origin tile = schedule.tile(0);
    auto copy_a = [&](uint32 stage, int step) {
      const Index m = MULTICAST && tile.m >= epilogue.rows() ? 0 : tile.m;  // an im2col copy must start inside the images
      operands.copy_a(a, {pipe.stage(stage), pipe.full(stage)}, tile.batch, m, pipe.first_step + step);
    };
    const int started = Operands::B_IS_CONSTANT ? op_min(STAGES, pipe.steps) : 0;
#pragma unroll
    for (int step = 0; step < STAGES; ++step)
      if (step < started) start_stage(tile, step, step);
    if (const Index row = tile.m / (TILE_M << MULTICAST); Operands::B_IS_CONSTANT && row < Tile::PREFETCHERS)
      for (int step = STAGES + row; step < op_min(pipe.steps, STAGES + Tile::PREFETCHED_STEPS); step += Tile::PREFETCHERS)
        operands.prefetch_b(b, {}, tile.batch, tile.n, pipe.first_step + step);
    wait_then_let_successor_start();
#pragma unroll
    for (int step = 0; step < STAGES; ++step)
      if (step < started) copy_a(step, step);

    Cursor at(started);
    for (int round = 0, first = started; schedule.has(round); ++round, first = 0) {
      tile = schedule.tile(round);
#pragma unroll 1
      for (int step = first; step < pipe.steps; ++step, at.advance()) {
        wait_phase(pipe.empty(at.stage), at.phase ^ 1);
        if (Tile::KEEPS_B && round * pipe.steps >= STAGES) arrive_expecting(pipe.full(at.stage), A_BYTES);
        else start_stage(tile, at.stage, step);
        copy_a(at.stage, step);
      }
    }
    prefetch_next_weights();
  }

  // Sums PIECES pieces, from piece `first` on, over `steps` steps from `at`. The pass that has the first piece waits for
  // the stages, and the one that has the last releases them, and passes the turn on if the tile `ends` with these steps.
  template <int PIECES>
  static DEVICE Cursor multiply(Accumulator* sums, int first, const Pipeline& pipe, int warpgroup, Cursor at, int steps, bool ends) {
    constexpr bool B_IS_N_MAJOR = Operands::B_IS_N_MAJOR;
    const bool is_last_pass = first + PIECES == SLABS * PIECES_N;
    auto is_refilled = [&](int step) { return is_last_pass && (PERSISTENT || Tile::RUN_STEPS || step + STAGES < steps); };
    auto release = [&](uint32 stage) {
      if (MULTICAST) {
        if (threadIdx.x % 32 < 2) arrive_in_peer(pipe.empty(stage), threadIdx.x % 32);
      } else if (threadIdx.x % 32 == 0) {
        arrive(pipe.empty(stage));
      }
    };
    const uint64 a = matrix_descriptor<K_BYTES>(pipe.ring + (TILE_M == WARPGROUP_M ? 0 : warpgroup * WARPGROUP_M * K_BYTES));
    const uint64 b = B_IS_N_MAJOR ? matrix_descriptor<128>(pipe.ring + A_BYTES, 64 * K_BYTES) : matrix_descriptor<K_BYTES>(pipe.ring + A_BYTES);
    uint32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      const uint32 stage = at.stage * (STAGE_BYTES / 16);
      if (first == 0) wait_phase(pipe.full(at.stage), at.phase);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < K_BYTES / 32; ++k)
#pragma unroll
        for (int i = 0; i < PIECES; ++i) {
          const int m = (first + i) / PIECES_N * 64, n = (first + i) % PIECES_N * PIECE_N;
          Tile::multiply(sums + i * PIECE_N / 2, moved(a, stage + (m * K_BYTES + 32 * k) / 16),
                         moved(b, stage + n * K_BYTES / 16 + (B_IS_N_MAJOR ? 128 : 2) * k), step > 0 || k > 0);
        }
      wgmma_commit();
      if (is_last_pass) wgmma_wait<1>();
      if (step > 0 && is_refilled(step - 1)) release(previous);
      previous = at.stage;
    }
    if (PING_PONG && is_last_pass && ends && threadIdx.x % 32 == 0) arrive(pipe.turn(warpgroup ^ 1));
    wgmma_wait<0>();
    if (is_refilled(steps - 1)) release(previous);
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
  static DEVICE int row_of(uint32 thread, int own_row) {
    return (TILE_M == WARPGROUP_M ? 0 : thread / 128 * WARPGROUP_M) + own_row / 2 * 64 + thread % 128 / 32 * 16 + own_row % 2 * 8 + thread % 32 / 4;
  }

  static DEVICE int vector_of(uint32 thread, int band) { return 4 * band + thread % 4; }

  // What the epilogue reads is fetched for AHEAD bands at first, EARLY of them before the main loop, and then for PACE
  // more as each band's accumulators become free.
  // With HOLDS_ELEMENTS that goes for the columns' values, and all the others are fetched before the main loop.
  DEVICE void compute_tile(const Pipeline& pipe, const Origin& tile, int warpgroup, int round) {
    constexpr int AHEAD = Tile::AHEAD, EARLY = Tile::EARLY, PACE = Tile::PACE;
    ColumnValues columns[BANDS];
    ElementValues elements[BANDS][OWN_ROWS];
    auto row = [&](int own_row) { return tile.m + row_of(threadIdx.x, own_row); };
    auto vector = [&](int band) { return tile.n / LANES + vector_of(threadIdx.x, band); };
    auto has_row = [&](int own_row) { return Tile::DIVIDES_M || row(own_row) < epilogue.rows(); };
    auto has_band = [&](int band) { return Tile::DIVIDES_N || vector(band) * LANES < epilogue.columns(); };
    auto fetch_elements = [&](int band) {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r)
        elements[band][r] = epilogue.fetch_elements(tile.batch, has_row(r) ? row(r) : 0, has_band(band) ? vector(band) : 0);
    };
    auto fetch_columns = [&](int band) { columns[band] = epilogue.fetch_columns(tile.batch, has_band(band) ? vector(band) : 0); };
    auto fetch = [&](int band) {
      fetch_columns(band);
      if (!Tile::HOLDS_ELEMENTS) fetch_elements(band);
    };
    EpilogueRow<Epilogue> rows[OWN_ROWS];
    auto sum_rows = [&] {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) rows[r].sum(epilogue, tile.batch, row(r));
    };
#pragma unroll
    for (int band = 0; band < EARLY; ++band) fetch_columns(band);
    if (WAITS_LATE) wait_then_let_successor_start();
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) rows[r].fetch(epilogue, tile.batch, row(r));
#pragma unroll
    for (int band = 0; band < (Tile::HOLDS_ELEMENTS ? BANDS : EARLY); ++band) fetch_elements(band);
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
        rows[r].finish(epilogue, has_band(band) && has_row(r), tile.batch, row(r), vector(band), values, columns[band], elements[band][r]);
      }
#pragma unroll
      for (int next = AHEAD + band * PACE; next < AHEAD + (band + 1) * PACE && next < BANDS; ++next) fetch(next);
    }
  }

  DEVICE void compute_unaligned_tile(const Pipeline& pipe, const Origin& tile, int warpgroup, int round) {
    Accumulators accumulators;
    main_loop(accumulators, pipe, warpgroup, round);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      finish_unaligned_rows<4 * WARPGROUPS, TILE_N>(epilogue, tile.batch, tile.m + row_of(threadIdx.x / 32 * 32, 2 * slab), tile.n, accumulators[slab]);
  }

  // A warp's vectors of one band and own row are a unit, and the blocks of the cluster own the units by turns. The other
  // blocks send their partial sums to the same warp of the owner, which adds them all in the order of the blocks.
  DEVICE void compute_split_k_tile(const Pipeline& pipe, const Origin& tile, uint32 warp) {
    constexpr int UNITS = BANDS * OWN_ROWS, OWNED = (UNITS + SPLIT_K - 1) / SPLIT_K;  // of one warp
    constexpr int PLANES = (SPLIT_K - 1) * LANES / 4;
    const uint32 rank = cluster_rank();
    auto owner_of = [&](int unit) { return (warp * UNITS + unit) % SPLIT_K; };
    auto owned = [&](int i) { return i * SPLIT_K + (rank - warp * UNITS) % SPLIT_K; };
    auto place = [&](uint32 unit, uint32 plane) {  // of four sums from each thread
      return pipe.partials() + (((warp * UNITS + unit) / SPLIT_K * PLANES + plane) * 32 + threadIdx.x % 32) * 16;
    };
    Index rows[OWNED], vectors[OWNED];
    bool is_live[OWNED];
    ColumnValues columns[OWNED];
    ElementValues elements[OWNED];
    EpilogueRow<Epilogue> own_rows[OWNED];
#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
      rows[i] = tile.m + row_of(threadIdx.x, owned(i) % OWN_ROWS);
      vectors[i] = tile.n / LANES + vector_of(threadIdx.x, owned(i) / OWN_ROWS);
      is_live[i] = owned(i) < UNITS && rows[i] < epilogue.rows() && vectors[i] * LANES < epilogue.columns();
      columns[i] = epilogue.fetch_columns(tile.batch, is_live[i] ? vectors[i] : 0);
    }
    uint32 to[UNITS];
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) to[unit] = in_peer(place(unit, (rank - (rank > owner_of(unit))) * (LANES / 4)), owner_of(unit));
    pin_registers(to);
    if (WAITS_LATE) wait_then_let_successor_start();
#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
      own_rows[i].fetch(epilogue, tile.batch, rows[i]);
      elements[i] = epilogue.fetch_elements(tile.batch, is_live[i] ? rows[i] : 0, is_live[i] ? vectors[i] : 0);
    }
    auto sum_rows = [&] {
#pragma unroll
      for (int i = 0; i < OWNED; ++i) own_rows[i].sum(epilogue, tile.batch, rows[i]);
    };
    if (!Tile::SUMS_LATE) sum_rows();

    Accumulators accumulators;
    main_loop(accumulators, pipe, warp / 4, 0);

    Accumulator own_sums[OWNED][LANES] = {};
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      const uint32 owner = owner_of(unit);
      Accumulator values[LANES];
      take_vector<Operands::B_IS_PACKED>(values, accumulators[unit % OWN_ROWS / 2], unit % 2, unit / OWN_ROWS);
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane)
        if (owner == rank) own_sums[unit / SPLIT_K][lane] = values[lane];
#pragma unroll
      for (int plane = 0; plane < LANES / 4; ++plane)
        if (owner != rank) send_to_peer(to[unit] + plane * 512, in_peer(pipe.partials_arrived(), owner), values + 4 * plane);
    }
    if (Tile::SUMS_LATE) sum_rows();
    wait_phase(pipe.partials_arrived(), 0);

#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
      if (UNITS % SPLIT_K && owned(i) >= UNITS) continue;
      Accumulator values[LANES] = {};
#pragma unroll
      for (int block = 0; block < SPLIT_K; ++block) {
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane)
          if (block == rank) values[lane] += own_sums[i][lane];
#pragma unroll
        for (int plane = 0; plane < LANES / 4 && block + 1 < SPLIT_K; ++plane) add_from_shared(values + 4 * plane, place(owned(i), block * (LANES / 4) + plane));
      }
      own_rows[i].finish(epilogue, is_live[i], tile.batch, rows[i], vectors[i], values, columns[i], elements[i]);
    }
  }

  DEVICE void run() {
    const Schedule schedule(epilogue);
    const int rank = SPLIT_K > 1 ? cluster_rank() : 0, share = operands.steps() / SPLIT_K, rest = operands.steps() % SPLIT_K;
    const Pipeline pipe = {kept(aligned_shared_memory()), kept(barriers_address()), rank * share + (rest ? op_min(rank, rest) : 0),
                           share + (rest && rank < rest)};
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
    if (SPLIT_K > 1 && threadIdx.x == 0) arrive_expecting(pipe.partials_arrived(), TILE_M * TILE_N * 4 / SPLIT_K * (SPLIT_K - 1));
    if (CLUSTER > 1) cluster_sync();

    if (warp >= 4 * WARPGROUPS) {
      if (SHIFTS_REGISTERS) give_up_registers<WARPGROUPS == 2 ? 40 : 32>();
      if (warp == 4 * WARPGROUPS && is_elected()) produce(schedule, pipe);
      __syncwarp();
      if (MULTICAST) cluster_sync();  // no block leaves while its peer may still arrive at its barriers
    } else {
      if (SHIFTS_REGISTERS) claim_registers<WARPGROUPS == 2 ? 232 : 160>();
      const int warpgroup = warp / 4;
      if (!WAITS_LATE) wait_then_let_successor_start();
      auto compute = [&](int round) {
        if constexpr (SPLIT_K > 1) compute_split_k_tile(pipe, schedule.tile(round), warp);
        else if constexpr (LANES == 1) compute_unaligned_tile(pipe, schedule.tile(round), warpgroup, round);
        else compute_tile(pipe, schedule.tile(round), warpgroup, round);
      };
      if constexpr (PERSISTENT) {
        for (int round = PING_PONG ? warpgroup : 0; schedule.has(round); round += 1 + PING_PONG) compute(round);
      } else if (schedule.has(PING_PONG ? warpgroup : 0)) {
        compute(0);
      }
      if (MULTICAST) cluster_sync();
    }
  }
};

// Fused attention on Hopper's wgmma, fed by TMA. Blocks are persistent, and a job is TILE_M queries of one head.
//
// A producer warp finds each job's keys and fills a ring of stages. Each consumer warpgroup takes 64 of the queries. In one
// step it multiplies them by KEYS keys, and the weights of the step before by their values. A stage holds both, and the
// steps run on from one job into the next. The warpgroups start their products in turn, so that one's softmax overlaps the
// others' products. It also overlaps its own second product, unless it IS_HOPEFUL and so needs that one's registers.
//
// Tile has the constants and two instructions, multiply_keys() and multiply_values(). Operands has the tensor maps, their
// copies, and visible_keys() and clear_keys() for a warp's queries. The rest is as in mma_attention.cuh.
#pragma once
#include "attention_fragments.cuh"
#include "hopper.cuh"

template <class Tile, class Operands, class Score, class Epilogue> struct WgmmaTmaAttention {
  Operands operands;
  Score score;
  Epilogue epilogue;

  using Element = typename Operands::Element;
  static constexpr int WARPGROUPS = Tile::WARPGROUPS, WARPS = 4 * WARPGROUPS, TILE_M = 64 * WARPGROUPS;
  static constexpr int KEYS = Tile::KEYS, OWN_KEYS = KEYS / 4, STAGES = Tile::STAGES, QUERY_STAGES = Tile::QUERY_STAGES;
  static constexpr int DEPTH = Operands::DEPTH, N = Operands::N;                     // the head sizes, in whole instructions
  static constexpr int KEY_PANELS = (DEPTH + 63) / 64, VALUE_PANELS = (N + 63) / 64;  // 128 bytes wide, as a swizzle is
  static constexpr int QUERY_BYTES = KEY_PANELS * TILE_M * 128, KEY_BYTES = KEY_PANELS * KEYS * 128, VALUE_BYTES = VALUE_PANELS * KEYS * 128;
  static constexpr int JOBS = 4;  // in the ring: one in its epilogue, and those whose queries have or await a stage

  struct Job {
    Index batch, first_row;  // the batch is negative after the last job
    KeySpan visible, clear[WARPS];
  };

  struct Board {
    uint64 full[STAGES], empty[STAGES], queries_full[QUERY_STAGES], queries_empty[QUERY_STAGES], values_landed;
    Job jobs[JOBS];
  };

  static DEVICE Board& board() {
    SHARED Board shared;
    return shared;
  }

  // A position in the ring, with the phase that its barriers are in.
  struct Cursor {
    uint32 stage = 0, phase = 0;

    DEVICE uint32 keys() const { return aligned_shared_memory() + QUERY_STAGES * QUERY_BYTES + stage * (KEY_BYTES + VALUE_BYTES); }
    DEVICE uint32 values() const { return keys() + KEY_BYTES; }
    DEVICE uint32 full() const { return shared_address(board().full) + 8 * stage; }
    DEVICE uint32 empty() const { return shared_address(board().empty) + 8 * stage; }
    DEVICE void advance() {
      if (++stage == STAGES) stage = 0, phase ^= 1;
    }
  };

  // The block's n-th job, and the stage of its queries.
  struct Round {
    uint32 number = 0;

    DEVICE Job& job() const { return board().jobs[number % JOBS]; }
    DEVICE uint32 queries() const { return aligned_shared_memory() + number % QUERY_STAGES * QUERY_BYTES; }
    DEVICE uint32 full() const { return shared_address(board().queries_full) + 8 * (number % QUERY_STAGES); }
    DEVICE uint32 empty() const { return shared_address(board().queries_empty) + 8 * (number % QUERY_STAGES); }
    DEVICE uint32 phase() const { return number / QUERY_STAGES & 1; }
  };

  // So that a mask can be read in vectors, TMA can deal a step's keys into four piles. A thread's keys are then runs of 8.
  static constexpr int RUN = Operands::DEALS_KEYS ? 8 : 2;
  static DEVICE int key_in_row(int row) { return RUN == 2 ? row : row % OWN_KEYS * 4 + row / OWN_KEYS; }
  static DEVICE int own_key(int i) { return i / RUN * 4 * RUN + i % RUN + threadIdx.x % 4 * RUN; }
  static DEVICE int register_of_key(int r, int i) { return register_of(r, RUN == 2 ? i : i % 4 * (KEYS / 16) + i / 4); }

  // Finds a block's job in a round. Where their lengths differ, as under a causal mask, they are sorted within sections of
  // heads whose keys share L2, up and down by turns and the shortest last, and the blocks take them back and forth.
  DEVICE bool find_job(uint32 round, Index& batch, Index& first_row) {
    using Count = Unsigned<Index>;
    const Count tiles = (epilogue.rows() - 1) / TILE_M + 1, heads = epilogue.batches();
    const Count number = Count(round) * gridDim.x + (Operands::HAS_RANGE && round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (number >= tiles * heads) return false;
    if constexpr (Operands::HAS_RANGE) {
      const Count width = op_max<Count>(4 * gridDim.x / tiles, 1), section = number / (width * tiles), within = number - section * width * tiles;
      const Count own_width = op_min<Count>(width, heads - section * width), rank = within / own_width;
      batch = section * width + within % own_width;
      first_row = (((heads - 1) / width - section) % 2 ? rank : tiles - 1 - rank) * TILE_M;
    } else {
      batch = number / tiles, first_row = number % tiles * TILE_M;
    }
    return true;
  }

  // Hands a job to the consumers, and returns its keys. Each of the producer's threads looks at one consumer warp's queries.
  DEVICE KeySpan post_job(Round round, const TensorMap* map, Index batch, Index first_row) {
    const int lane = threadIdx.x % 32;
    KeySpan visible = {0, int(operands.keys())}, clear = {};
    if (Operands::HAS_RANGE && batch >= 0) {
      const Index top = op_min<Index>(first_row + lane % WARPS * 16, epilogue.rows() - 1), bottom = op_min<Index>(top + 15, epilogue.rows() - 1);
      visible = operands.visible_keys(batch, top, bottom), clear = operands.clear_keys(batch, top, bottom);
#pragma unroll
      for (int distance = 1; distance < WARPS; distance *= 2) {
        visible.first = op_min<int>(visible.first, __shfl_xor_sync(~0u, visible.first, distance));
        visible.end = op_max<int>(visible.end, __shfl_xor_sync(~0u, visible.end, distance));
      }
    }
    wait_phase(round.empty(), round.phase() ^ 1);
    if (Operands::HAS_RANGE && lane < WARPS) round.job().clear[lane] = clear;
    if (lane == 0) round.job().batch = batch, round.job().first_row = first_row, round.job().visible = visible;
    if (lane < WARPS) arrive(round.full());  // each for what it has written
    __syncwarp();
    if (is_elected()) {
      arrive_expecting(round.full(), batch >= 0 ? QUERY_BYTES : 0);
      if (batch >= 0) operands.copy_queries(map, {round.queries(), round.full()}, batch, first_row);
    }
    return visible;
  }

  // A step's keys, of which `count` are live.
  struct Step { Index batch; int first, count; };

  // Values beyond a key range may hold NaN, which a weight of 0 would spread.
  static DEVICE void erase_dead_values(uint32 values, int count) {
    const uint32 zeros[4] = {};
#pragma unroll 1
    for (int chunk = threadIdx.x % 32; chunk < VALUE_BYTES / 16; chunk += 32)
      if (key_in_row(chunk / 8 % KEYS) >= count) store_16_bytes(values + 16 * chunk, zeros);
    publish_to_wgmma();
    __syncwarp();
  }

  DEVICE void produce() {
    const TensorMap *queries = operands.map_of_queries(), *keys = operands.map_of_keys(), *values = operands.map_of_values();
    const uint32 values_landed = shared_address(&board().values_landed);
    wait_for_inputs();

    Cursor at;
    Step before = {-1};
    uint32 erasures = 0;
#pragma unroll 1
    for (Round round;; ++round.number) {
      Index batch = -1, first_row = 0;
      const bool has_job = find_job(round.number, batch, first_row);
      const KeySpan visible = post_job(round, queries, batch, first_row);
      int first = visible.first;
#pragma unroll 1
      do {
        const bool erases = Operands::HAS_DEAD_VALUES && before.batch >= 0 && before.count < KEYS, copies_values = before.batch >= 0 && !erases;
        wait_phase(at.empty(), at.phase ^ 1);
        if (erases) {
          if (is_elected()) arrive_expecting(values_landed, VALUE_BYTES), operands.copy_values(values, {at.values(), values_landed}, before.batch, before.first);
          wait_phase(values_landed, erasures++ & 1);
          erase_dead_values(at.values(), before.count);
        }
        __syncwarp();
        if (is_elected()) {
          arrive_expecting(at.full(), has_job * KEY_BYTES + copies_values * VALUE_BYTES);
          if (has_job) operands.copy_keys(keys, {at.keys(), at.full()}, batch, first);
          if (copies_values) operands.copy_values(values, {at.values(), at.full()}, before.batch, before.first);
        }
        if (!has_job) return;
        before = {batch, first, visible.end - first};
        at.advance();
      } while ((first += KEYS) < visible.end);
    }
  }

  // What a consumer carries from step to step.
  struct Progress {
    Cursor at;
    Round round;
    int warp, first, end;  // the step's first key, and the end of the job's
    float outputs[N / 2] = {};
    uint32 weights[OWN_KEYS];  // accumulators are already laid out as a 16-bit A operand
    uint32 queries[Tile::HOLDS_QUERIES ? DEPTH / 16 : 1][4];
    RunningSoftmax<2> softmax;
  };

  static DEVICE void release(uint32 barrier) {
    if (threadIdx.x % 32 == 0) arrive(barrier);
  }

  static DEVICE void await_turn(int warpgroup) {
    if (WARPGROUPS > 1) named_sync(1 + warpgroup, 256);
  }

  static DEVICE void pass_turn(int warpgroup) {
    if (WARPGROUPS > 1) named_arrive(warpgroup == WARPGROUPS - 1 ? 1 : 2 + warpgroup, 256);
  }

  static DEVICE Index row_in(const Job& job, int own_row) { return job.first_row + Index(threadIdx.x / 32 * 16 + 8 * own_row + threadIdx.x % 32 / 4); }

  // Waits for the round's job, and returns whether there is one. The shuffles tell the compiler what all threads agree on.
  static DEVICE bool start_job(Progress& own) {
    wait_phase(own.round.full(), own.round.phase());
    const Job& job = own.round.job();
    if (__shfl_sync(~0u, int(job.batch < 0), 0)) return false;
    own.first = __shfl_sync(~0u, job.visible.first, 0), own.end = __shfl_sync(~0u, job.visible.end, 0);
    if constexpr (Tile::HOLDS_QUERIES) {
      const int row = own.warp * 16 + row_of_a();
#pragma unroll
      for (int k = 0; k < DEPTH / 16; ++k)
        load_matrices(own.queries[k], own.round.queries() + (k / 4 * TILE_M + row) * 128 + (k % 4 * 2 + chunk_in_a() ^ row % 8) * 16);
    }
    return true;
  }

  static DEVICE void multiply_keys(float (&scores)[KEYS / 2], Progress& own) {
    const uint64 a = matrix_descriptor<128>(own.round.queries() + own.warp / 4 * 64 * 128), b = matrix_descriptor<128>(own.at.keys());
#pragma unroll
    for (int k = 0; k < DEPTH / 16; ++k) {
      if constexpr (Tile::HOLDS_QUERIES) Tile::multiply_keys(scores, own.queries[k], b + k / 4 * KEYS * 8 + k % 4 * 2, k > 0);
      else Tile::multiply_keys(scores, a + k / 4 * TILE_M * 8 + k % 4 * 2, b + k / 4 * KEYS * 8 + k % 4 * 2, k > 0);
    }
    wgmma_commit();
  }

  static DEVICE void multiply_values(Progress& own) {
    const uint64 b = matrix_descriptor<128>(own.at.values(), KEYS * 128);
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k) Tile::multiply_values(own.outputs, own.weights + 4 * k, b + 128 * k, true);
    wgmma_commit();
  }

  // Stores the outputs of the round before, and clears them.
  DEVICE void finish_job(Progress& own, const RunningSoftmax<2>& softmax) {
    const Job& job = Round{own.round.number - 1}.job();
    const Index batch = job.batch;
#pragma unroll
    for (int r = 0; r < 2; ++r) finish_query<N, Score>(epilogue, batch, row_in(job, r), own.outputs, r, softmax.rows[r]);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) own.outputs[i] = 0;
    __syncwarp();  // or ptxas takes the whole main loop for divergent
  }

  // The block's very first step has no values to multiply. Any other job's first step finishes the job before.
  template <bool HAS_VALUES> DEVICE void take_step(Progress& own, bool starts_job) {
    constexpr int LANES = Score::LANES;
    constexpr bool IS_HOPEFUL = Tile::IS_HOPEFUL && HAS_VALUES;
    const Job& job = own.round.job();
    const int count = own.end - own.first;
    bool is_clear = !Score::HAS_MASK;
    if constexpr (Score::HAS_MASK && Operands::HAS_CLEAR_KEYS)
      is_clear = __shfl_sync(~0u, int(job.clear[own.warp].first <= own.first && op_min(own.first + KEYS, own.end) <= job.clear[own.warp].end), 0);
    auto live_row = [&](int r) { return op_min<Index>(row_in(job, r), epilogue.rows() - 1); };
    auto key_vector = [&](int i) {
      const Unsigned<Index> vector = uint32(own.first) / LANES + uint32(own_key(i)) / LANES;
      return Index(Tile::DIVIDES_KEYS ? vector : op_min<Unsigned<Index>>(vector, (operands.keys() - 1) / LANES));
    };
    typename Score::ScoreValues fetched[2][OWN_KEYS / LANES];
    if (!is_clear) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
#pragma unroll
        for (int i = 0; i < OWN_KEYS; i += LANES) fetched[r][i / LANES] = score.fetch_scores(job.batch, live_row(r), key_vector(i));
    }

    float scores[KEYS / 2];
    await_turn(own.warp / 4);
    if (HAS_VALUES) pin_registers(own.outputs), pin_registers(own.weights);
    wgmma_begin();
    multiply_keys(scores, own);
    if (HAS_VALUES) multiply_values(own);
    pass_turn(own.warp / 4);
    wgmma_wait<HAS_VALUES && !IS_HOPEFUL>();
    pin_registers(scores);
    const uint32 spent = own.at.empty();
    own.at.advance();
    auto end_products = [&] {
      if (HAS_VALUES) pin_registers(own.outputs), pin_registers(own.weights);
      release(spent);
    };
    if (IS_HOPEFUL) end_products();
    if (Tile::HOLDS_QUERIES ? starts_job : count <= KEYS) release(own.round.empty());

    if (is_clear) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) scores[i] = score.unmasked(job.batch, live_row(i / 2 % 2), scores[i]);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r)
#pragma unroll
        for (int i = 0; i < OWN_KEYS; i += LANES)
          apply_score(score, job.batch, live_row(r), key_vector(i), scores, [&](int lane) { return register_of_key(r, i + lane); }, fetched[r][i / LANES]);
    }
    if (!Tile::DIVIDES_KEYS && count < KEYS) {
#pragma unroll
      for (int i = 0; i < OWN_KEYS; ++i)
        if (own_key(i) - own_key(0) >= count - own_key(0)) scores[register_of_key(0, i)] = scores[register_of_key(1, i)] = FragmentSoftmax::minus_infinity();
    }
    const float scale = is_clear ? score.scale() : 1;
    auto shrink = [&](int r, float decay) {
#pragma unroll
      for (int i = 0; i < N / 4; ++i) own.outputs[register_of(r, i)] *= decay;
    };
    const RunningSoftmax<2> finished = own.softmax;
    if (starts_job) own.softmax = {};

    if constexpr (IS_HOPEFUL) {
      if (starts_job) finish_job(own, finished);
      own.softmax.template weigh_hopefully<Element>(own.weights, scores, scale, !is_clear, shrink);
      wait_phase(own.at.full(), own.at.phase);
    } else {
      float tops[2], decays[2] = {};
      own.softmax.find_tops(tops, scores, scale);
      const bool has_risen = own.softmax.rise(tops, [&](int r, float decay) { decays[r] = decay; });
      own.softmax.weigh(scores, scale);
      pin_registers(scores);
      wait_phase(own.at.full(), own.at.phase);  // but for this loop, ptxas would move the next wait above the exponentials
      wgmma_wait<0>();
      end_products();
#pragma unroll
      for (int i = 0; i < OWN_KEYS; ++i) own.weights[i] = encode_pair<Element>(scores[2 * i], scores[2 * i + 1]);
      if (HAS_VALUES && starts_job) finish_job(own, finished);
      else if (HAS_VALUES && has_risen) shrink(0, decays[0]), shrink(1, decays[1]);
    }
  }

  DEVICE void consume(int warp) {
    Progress own;
    own.warp = warp;
    wait_for_inputs();
    if (!start_job(own)) return;
    if (warp / 4 == WARPGROUPS - 1) pass_turn(warp / 4);
    wait_phase(own.at.full(), own.at.phase);
    take_step<false>(own, true);
#pragma unroll 1
    while (true) {
      const bool starts_job = (own.first += KEYS) >= own.end;
      if (starts_job && (++own.round.number, !start_job(own))) break;
      take_step<true>(own, starts_job);
    }
    if (warp < 4) await_turn(0);  // which the last warpgroup has passed on

    pin_registers(own.outputs), pin_registers(own.weights);
    wgmma_begin();
    multiply_values(own);
    wgmma_wait<0>();
    pin_registers(own.outputs);
    finish_job(own, own.softmax);
  }

  DEVICE void run() {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 0 && is_elected()) {
      for (uint32 i = 0; i < STAGES; ++i) barrier_init(Cursor{i}.full(), 1), barrier_init(Cursor{i}.empty(), WARPS);
      for (uint32 i = 0; i < QUERY_STAGES; ++i) barrier_init(Round{i}.full(), WARPS + 1), barrier_init(Round{i}.empty(), WARPS);
      if (Operands::HAS_DEAD_VALUES) barrier_init(shared_address(&board().values_landed), 1);
      publish_barriers();
    }
    __syncthreads();
    if (warp >= WARPS) {
      if constexpr (WARPGROUPS > 1) give_up_registers<Tile::PRODUCER_REGISTERS>();
      if (warp == WARPS) produce();
    } else {
      if constexpr (WARPGROUPS > 1) claim_registers<Tile::CONSUMER_REGISTERS>();
      consume(warp);
    }
  }
};

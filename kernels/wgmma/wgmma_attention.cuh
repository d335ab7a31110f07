// Fused attention on Hopper's wgmma, for 16-bit operands. Each of a block's warpgroups takes 64 queries of one head,
// and all go through the keys KEYS at a time with an online softmax. Operands come by cp.async, which needs no tensor map.
//
// Tile has the constants and two instructions, multiply_keys() and multiply_values(). Its reuse() replaces what the score
// would load anew in every step by the first step's values. The rest is as in mma_attention.cuh.
#pragma once
#include "attention_fragments.cuh"
#include "hopper.cuh"

template <class Tile, class Operands, class Score, class Epilogue> struct WgmmaAttention {
  Operands operands;
  Score score;
  Epilogue epilogue;

  using Element = typename Operands::Element;
  static constexpr int THREADS = Tile::THREADS, TILE_M = THREADS / 2, KEYS = Tile::KEYS, OWN_KEYS = KEYS / 4, STAGES = Tile::STAGES;
  static constexpr int KEY_CHUNKS = Operands::KEY_CHUNKS, VALUE_CHUNKS = Operands::VALUE_CHUNKS, N = 16 * VALUE_CHUNKS / sizeof(Element);
  static constexpr int KEY_PANELS = (KEY_CHUNKS + 7) / 8, VALUE_PANELS = (VALUE_CHUNKS + 7) / 8;  // 128 bytes wide, as a swizzle is
  static constexpr int QUERY_BYTES = KEY_PANELS * TILE_M * 128, KEY_BYTES = KEY_PANELS * KEYS * 128;
  static constexpr int STAGE_BYTES = KEY_BYTES + VALUE_PANELS * KEYS * 128;
  static constexpr int AHEAD = STAGES - 1 - Tile::OVERLAPS;  // with OVERLAPS, a stage's values are still read in the next step
  static constexpr float VANISHING = -88;                    // a score this far under the shift has a weight of exactly 0

  // Where a mask can be read in vectors, keys are shuffled within each 32, so that a thread's are 8 adjacent ones.
  static constexpr int RUN = Score::LANES > 2 ? 8 : 2;
  static DEVICE int key_in_column(int column) { return RUN == 2 ? column : (column & ~30) | (column & 6) << 2 | (column & 24) >> 2; }
  static DEVICE int own_key(int i) { return (i / RUN * 4 + threadIdx.x % 4) * RUN + i % RUN; }

  // Copies rows into swizzled panels. Unless they are all there, those from `count` on are zero.
  template <int ROWS, int CHUNKS, bool ARE_KEYS, bool ARE_ALL_THERE, class Source>
  static DEVICE void copy_rows(SharedAddress to, Index first, Index count, Source source) {
    constexpr bool SHARES_CHUNKS = Tile::COPIES_WORDS && THREADS / 4 % CHUNKS == 0;  // so that a warp's words are adjacent
    constexpr int AT_ONCE = SHARES_CHUNKS ? THREADS / 4 : THREADS;
    const uint32 own = SHARES_CHUNKS ? threadIdx.x / 4 : threadIdx.x;
#pragma unroll
    for (int start = 0; start < ROWS * CHUNKS; start += AT_ONCE) {
      const bool is_regular = AT_ONCE % CHUNKS == 0;
      const int row = is_regular ? start / CHUNKS + own / CHUNKS : (start + own) / CHUNKS;
      const int chunk = is_regular ? own % CHUNKS : (start + own) % CHUNKS;
      if (start + AT_ONCE > ROWS * CHUNKS && row >= ROWS) continue;
      const Index wanted = first + (ARE_KEYS ? key_in_column(row) : row);
      const Chunk from = source(ARE_ALL_THERE ? wanted : op_min<Index>(wanted, count - 1), chunk).only_if(ARE_ALL_THERE || wanted < count);
      const int offset = (chunk / 8 * ROWS + row) * 128 + (chunk % 8 ^ row % 8) * 16;
      if (!SHARES_CHUNKS) copy_chunk(to + offset, from);
      else copy_word_of_chunk(to + offset, from, threadIdx.x % 4 * 4);
      if (SHARES_CHUNKS && threadIdx.x % 4 == 0) copy_odd_bytes(to + offset, from);
    }
  }

  template <bool ARE_ALL_THERE> DEVICE void copy_stage(Index batch, SharedAddress to, Index first) {
    auto key = [&](Index n, int chunk) { return operands.chunk_of_key(batch, n, chunk); };
    auto value = [&](Index n, int chunk) { return operands.chunk_of_value(batch, n, chunk); };
    copy_rows<KEYS, KEY_CHUNKS, true, ARE_ALL_THERE>(to, first, operands.keys(), key);
    copy_rows<KEYS, VALUE_CHUNKS, true, ARE_ALL_THERE>(to + KEY_BYTES, first, operands.keys(), value);
  }

  static DEVICE void multiply_keys(float (&scores)[KEYS / 2], SharedAddress queries, SharedAddress keys) {
    const uint64 a = matrix_descriptor<128>(queries), b = matrix_descriptor<128>(keys);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < KEY_CHUNKS / 2; ++k) Tile::multiply_keys(scores, a + k / 4 * TILE_M * 8 + k % 4 * 2, b + k / 4 * KEYS * 8 + k % 4 * 2, k > 0);
    wgmma_commit();
  }

  static DEVICE void multiply_values(float (&outputs)[N / 2], const float (&scores)[KEYS / 2], SharedAddress values) {
    uint32 weights[OWN_KEYS];  // accumulators are already laid out as a 16-bit A operand
#pragma unroll
    for (int i = 0; i < OWN_KEYS; ++i) weights[i] = encode_pair<Element>(scores[2 * i], scores[2 * i + 1]);
    const uint64 b = matrix_descriptor<128>(values, KEYS * 128);
    pin_registers(outputs), pin_registers(weights);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k) Tile::multiply_values(outputs, weights + 4 * k, b + 128 * k, true);
    wgmma_commit();
  }

  // Turns a step's scores into weights, and rescales the outputs so far if a row's maximum has risen.
  static DEVICE void weigh(float (&scores)[KEYS / 2], float scale, float (&outputs)[N / 2], RunningSoftmax<2>& softmax) {
    float tops[2];
    softmax.find_tops(tops, scores, scale);
    const bool vanishes = tops[0] - softmax.rows[0].largest < VANISHING && tops[1] - softmax.rows[1].largest < VANISHING;
    if (Score::HAS_MASK && !__any_sync(~0u, !vanishes)) {  // the values are still multiplied, so that a NaN among them spreads
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) scores[i] = 0;
      return;
    }
    softmax.rise(tops, [&](int r, float decay) {
#pragma unroll
      for (int i = 0; i < N / 4; ++i) outputs[register_of(r, i)] *= decay;
    });
    softmax.weigh(scores, scale);
  }

  DEVICE void run() {
    const SharedAddress queries = aligned_shared_memory(), stages = queries + QUERY_BYTES;
    const Index keys = operands.keys();
    const Index tiles = (epilogue.rows() - 1) / TILE_M + 1, batch = Index(blockIdx.x) / tiles, m0 = Index(blockIdx.x) % tiles * TILE_M;
    const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);  // so that the compiler knows it is the same in all threads
    auto row = [&](int r) { return m0 + Index(threadIdx.x / 32 * 16 + 8 * r + threadIdx.x % 32 / 4); };
    auto live_row = [&](int r) { return op_min<Index>(row(r), epilogue.rows() - 1); };
    auto copy_keys = [&](Index first, int stage) {
      if (first + KEYS <= keys) copy_stage<true>(batch, stages + stage * STAGE_BYTES, first);
      else if (!Tile::DIVIDES_KEYS && first < keys) copy_stage<false>(batch, stages + stage * STAGE_BYTES, first);
      commit_copies();
    };
    wait_then_let_successor_start();
    if (batch >= epilogue.batches()) return;

    copy_rows<TILE_M, KEY_CHUNKS, false, false>(queries, m0, epilogue.rows(), [&](Index m, int chunk) { return operands.chunk_of_query(batch, m, chunk); });
#pragma unroll
    for (int stage = 0; stage < AHEAD; ++stage) copy_keys(stage * KEYS, stage);

    const float minus_infinity = FragmentSoftmax::minus_infinity();
    float outputs[N / 2] = {};
    RunningSoftmax<2> softmax;
    typename Score::ScoreValues at_first[2][OWN_KEYS / Score::LANES];
    if constexpr (Tile::REUSES) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
#pragma unroll
        for (int i = 0; i < OWN_KEYS; i += Score::LANES) at_first[r][i / Score::LANES] = score.fetch_scores(batch, live_row(r), own_key(i) / Score::LANES);
    }
    int stage = 0;
#pragma unroll 1
    for (Index first = 0; first < keys; first += KEYS, stage = (stage + 1) % STAGES) {
      auto key_vector = [&](int i) {
        const Index key = first + own_key(i);
        return (Tile::DIVIDES_KEYS ? key : op_min<Index>(key, keys - 1)) / Score::LANES;
      };
      typename Score::ScoreValues fetched[2][OWN_KEYS / Score::LANES];
#pragma unroll
      for (int r = 0; r < 2; ++r)
#pragma unroll
        for (int i = 0; i < OWN_KEYS; i += Score::LANES) {
          fetched[r][i / Score::LANES] = score.fetch_scores(batch, live_row(r), key_vector(i));
          if constexpr (Tile::REUSES) Tile::reuse(fetched[r][i / Score::LANES], at_first[r][i / Score::LANES]);
        }

      wait_for_copies<AHEAD - 1>();
      publish_to_wgmma();
      __syncthreads();
      float scores[KEYS / 2];
      multiply_keys(scores, queries + warpgroup * 64 * 128, stages + stage * STAGE_BYTES);
      copy_keys(first + AHEAD * KEYS, (stage + AHEAD) % STAGES);
      wgmma_wait<0>();
      pin_registers(scores), pin_registers(outputs);

#pragma unroll
      for (int r = 0; r < 2; ++r)
#pragma unroll
        for (int i = 0; i < OWN_KEYS; i += Score::HAS_MASK ? Score::LANES : 1) {
          auto place = [&](int lane) { return register_of(r, i + lane); };
          if constexpr (Score::HAS_MASK) apply_score(score, batch, live_row(r), key_vector(i), scores, place, fetched[r][i / Score::LANES]);
          else scores[place(0)] = score.unmasked(batch, live_row(r), scores[place(0)]);
        }
      if (!Tile::DIVIDES_KEYS && first + KEYS > keys) {
#pragma unroll
        for (int i = 0; i < OWN_KEYS; ++i)
          if (first + own_key(i) >= keys) scores[register_of(0, i)] = scores[register_of(1, i)] = minus_infinity;
      }
      weigh(scores, Score::HAS_MASK ? 1 : score.scale(), outputs, softmax);
      multiply_values(outputs, scores, stages + stage * STAGE_BYTES + KEY_BYTES);
      if (!Tile::OVERLAPS) wgmma_wait<0>();
    }
    wgmma_wait<0>();
    pin_registers(outputs);
#pragma unroll
    for (int r = 0; r < 2; ++r) finish_query<N, Score>(epilogue, batch, row(r), outputs, r, softmax.rows[r]);
  }
};

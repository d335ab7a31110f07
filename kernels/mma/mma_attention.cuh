// Fused attention on mma.sync. A block takes TILE_M queries of one head, and goes through the keys KEYS at a time with
// an online softmax. With few queries, KEY_SPLITS warps take the same ones and different keys, and merge at the end.
//
// Tile has the constants. Operands has the type Element, keys(), and chunk_of_query(), chunk_of_key() and
// chunk_of_value(). onnxgpu/codegen/attention.py describes Score, and epilogue.py Epilogue.
#pragma once
#include "attention_fragments.cuh"
#include "row_copies.cuh"

template <class Tile, class Operands, class Score, class Epilogue> struct MmaAttention {
  Operands operands;
  Score score;
  Epilogue epilogue;

  using Element = typename Operands::Element;
  static constexpr int THREADS = Tile::THREADS, WARPS_M = Tile::WARPS_M, SLABS = Tile::SLABS, KEYS = Tile::KEYS, KEY_SPLITS = Tile::KEY_SPLITS;
  static constexpr int KEY_CHUNKS = Operands::KEY_CHUNKS, VALUE_CHUNKS = Operands::VALUE_CHUNKS, N = 16 * VALUE_CHUNKS / sizeof(Element);
  static constexpr int STAGE_KEYS = KEYS * KEY_SPLITS, TILE_M = 16 * SLABS * WARPS_M, OWN_ROWS = 2 * SLABS;
  static constexpr int KEY_PITCH = 16 * KEY_CHUNKS + 16, VALUE_PITCH = 16 * VALUE_CHUNKS + 16;  // of PaddedRows
  static constexpr int QUERY_BYTES = TILE_M * KEY_PITCH, KEY_BYTES = STAGE_KEYS * KEY_PITCH;
  static constexpr int STAGE_BYTES = KEY_BYTES + STAGE_KEYS * VALUE_PITCH;

  using Scores = float[SLABS * KEYS / 2];
  using Outputs = float[SLABS][N / 2];

  // The copies of ROWS keys and their values into a stage, by SHARERS threads. Those from `end` on are zero.
  template <int ROWS, int SHARERS> struct StageCopies {
    using KeyCopies = RowCopies<ROWS, KEY_CHUNKS, SHARERS>;
    KeyCopies keys;
    RowCopies<ROWS, VALUE_CHUNKS, SHARERS> values;

    template <class Wanted = typename KeyCopies::EveryRow>
    DEVICE void start(Operands operands, SharedAddress stage, Index batch, Index first, Index end, Wanted is_wanted = {}) {
      auto key = [&](int row, int chunk) { return operands.chunk_of_key(batch, op_min<Index>(first + row, end - 1), chunk).only_if(first + row < end); };
      auto value = [&](int row, int chunk) { return operands.chunk_of_value(batch, op_min<Index>(first + row, end - 1), chunk).only_if(first + row < end); };
      keys.start(PaddedRows<KEY_CHUNKS>{stage}, key, is_wanted), values.start(PaddedRows<VALUE_CHUNKS>{stage + KEY_BYTES}, value, is_wanted);
    }

    template <class Wanted = typename KeyCopies::EveryRow> DEVICE void finish(SharedAddress stage, Wanted is_wanted = {}) {
      keys.finish(PaddedRows<KEY_CHUNKS>{stage}, is_wanted), values.finish(PaddedRows<VALUE_CHUNKS>{stage + KEY_BYTES}, is_wanted);
    }
  };

  static DEVICE void multiply_keys(Scores& scores, SharedAddress queries, SharedAddress keys, int count) {
#pragma unroll
    for (int chunk = 0; chunk < KEY_CHUNKS; chunk += 2) {
      uint32 a[SLABS][4];
#pragma unroll
      for (int i = 0; i < SLABS; ++i) load_operand<Element>(a[i], queries + (16 * i + row_of_a()) * KEY_PITCH + (chunk + chunk_in_a()) * 16);
#pragma unroll
      for (int j = 0; j < KEYS / 16; ++j) {
        if (16 * j >= count) continue;
        uint32 b[4];
        load_operand<Element>(b, keys + (16 * j + row_of_b()) * KEY_PITCH + (chunk + chunk_in_b()) * 16);
#pragma unroll
        for (int i = 0; i < SLABS; ++i) {
          Instructions::mma<Element, Element>(scores + i * KEYS / 2 + 8 * j, a[i], b[0], b[1]);
          Instructions::mma<Element, Element>(scores + i * KEYS / 2 + 8 * j + 4, a[i], b[2], b[3]);
        }
      }
    }
  }

  // Accumulators are already laid out as a 16-bit A operand. For TF32 they are too, once the keys take another order.
  static DEVICE void multiply_values(Outputs& outputs, const Scores& weights, SharedAddress values, int count) {
    constexpr int K = 32 / sizeof(Element);
#pragma unroll
    for (int k = 0; k < KEYS / K; ++k) {
      if (K * k >= count) continue;
      uint32 a[SLABS][4];
#pragma unroll
      for (int i = 0; i < SLABS; ++i)
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const float* slab = weights + i * KEYS / 2;
          if constexpr (sizeof(Element) == 2) a[i][r] = encode_pair<Element>(slab[8 * k + 2 * r], slab[8 * k + 2 * r + 1]);
          else a[i][r] = to_tf32(bit_cast<uint32>(slab[4 * k + r % 2 * 2 + r / 2]));
        }
#pragma unroll
      for (int j = 0; j < N / 16; ++j) {
        uint32 b[4];
        if constexpr (sizeof(Element) == 2) {
          load_matrices<true>(b, values + (16 * k + row_of_a()) * VALUE_PITCH + (2 * j + chunk_in_a()) * 16);
        } else {
          const SharedAddress own = values + (8 * k + threadIdx.x % 4 * 2) * VALUE_PITCH + (16 * j + threadIdx.x % 32 / 4) * 4;
#pragma unroll
          for (int r = 0; r < 4; ++r) b[r] = to_tf32(load_word(own + r % 2 * VALUE_PITCH + r / 2 * 32));
        }
#pragma unroll
        for (int i = 0; i < SLABS; ++i) {
          Instructions::mma<Element, Element>(outputs[i] + 8 * j, a[i], b[0], b[1]);
          Instructions::mma<Element, Element>(outputs[i] + 8 * j + 4, a[i], b[2], b[3]);
        }
      }
    }
  }

  // The splits' results meet in the memory that held the keys, and all threads share out the vectors to finish.
  DEVICE void finish_splits(const Outputs& outputs, const FragmentSoftmax (&rows)[OWN_ROWS], Index batch, Index m0, int warp_m, int split) {
    constexpr int LANES = Epilogue::LANES, VECTORS = N / LANES;
    struct alignas(16) Partial { float outputs[N], largest, total, padding[6]; };
    auto& partials = dynamic_shared_as<Partial[KEY_SPLITS][TILE_M]>();
    __syncthreads();
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      Partial& own = partials[split][warp_m + 8 * r + threadIdx.x % 32 / 4];
      const float total = FragmentSoftmax::across_sharers(rows[r].total, [](float a, float b) { return a + b; });
#pragma unroll
      for (int i = 0; i < N / 4; ++i) own.outputs[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2] = outputs[r / 2][register_of(r, i)];
      if (threadIdx.x % 4 == 0) own.largest = rows[r].largest, own.total = total;
    }
    __syncthreads();
#pragma unroll 1
    for (uint32 number = threadIdx.x; number < TILE_M * VECTORS; number += THREADS) {
      const Index m = number / VECTORS, vector = number % VECTORS;
      if (m0 + m >= epilogue.rows() || vector * LANES >= epilogue.columns()) continue;
      const auto columns = epilogue.fetch_columns(batch, vector);
      const auto elements = epilogue.fetch_elements(batch, m0 + m, vector);
      OnlineSoftmax<float, 1, true> softmax = {partials[0][m].largest, 0};
      float values[LANES] = {};
#pragma unroll
      for (int from = 1; from < KEY_SPLITS; ++from) softmax.largest = op_max(softmax.largest, partials[from][m].largest);
#pragma unroll
      for (int from = 0; from < KEY_SPLITS; ++from) {
        const Partial& theirs = partials[from][m];
        const float weight = quick_exp(theirs.largest - softmax.shift());
        softmax.total += weight * theirs.total;
#pragma unroll
        for (int i = 0; i < LANES; ++i) values[i] += weight * theirs.outputs[vector * LANES + i];
      }
      const auto normalised = softmax.template normaliser<Score>();
#pragma unroll
      for (int i = 0; i < LANES; ++i) values[i] = normalised(values[i]);
      epilogue.finish(batch, m0 + m, vector, values, columns, elements);
    }
  }

  DEVICE void run() {
    const Index keys = operands.keys();
    const Index tiles = (epilogue.rows() - 1) / TILE_M + 1, batch = Index(blockIdx.x) / tiles, m0 = Index(blockIdx.x) % tiles * TILE_M;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so that the compiler knows it is the same in all threads
    const int split = warp / WARPS_M, warp_m = warp % WARPS_M * 16 * SLABS, pair = threadIdx.x % 4 * 2;
    auto row = [&](int own_row) { return m0 + warp_m + 8 * own_row + Index(threadIdx.x % 32 / 4); };
    auto live_row = [&](int own_row) { return op_min<Index>(row(own_row), epilogue.rows() - 1); };
    wait_for_inputs();
    if (batch >= epilogue.batches()) return;

    const SharedAddress queries = dynamic_shared_memory<Tile::SHARED_BYTES>();
    auto stage_at = [&](Index stage) { return queries + QUERY_BYTES + int(stage) * STAGE_BYTES; };
    RowCopies<TILE_M, KEY_CHUNKS, THREADS> query_copies;
    StageCopies<STAGE_KEYS, THREADS> copies;
    query_copies.start(PaddedRows<KEY_CHUNKS>{queries}, [&](int m, int chunk) {
      return operands.chunk_of_query(batch, op_min<Index>(m0 + m, epilogue.rows() - 1), chunk).only_if(m0 + m < epilogue.rows());
    });
    if (keys > 0) copies.start(operands, stage_at(0), batch, 0, keys);
    Instructions::commit_copies();
    query_copies.finish(PaddedRows<KEY_CHUNKS>{queries});

    const float minus_infinity = FragmentSoftmax::minus_infinity();
    const bool has_rows = m0 + warp_m < epilogue.rows();
    Outputs outputs = {};
    RunningSoftmax<OWN_ROWS> softmax;

#pragma unroll 1
    for (Index start = 0, stage = 0; start < keys; start += STAGE_KEYS, stage ^= 1) {
      const Index first = start + split * KEYS;
      const int count = Tile::DIVIDES_KEYS ? KEYS : op_min<Index>(KEYS, keys - first);
      auto key_vector = [&](int i) {  // of the thread's i-th key in a row
        const Index key = first + i / 2 * 8 + pair + i % 2;
        return (Tile::DIVIDES_KEYS ? key : op_min<Index>(key, keys - 1)) / Score::LANES;
      };
      typename Score::ScoreValues fetched[OWN_ROWS][KEYS / 4 / Score::LANES];
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
        for (int i = 0; i < KEYS / 4; i += Score::LANES) fetched[r][i / Score::LANES] = score.fetch_scores(batch, live_row(r), key_vector(i));
      copies.finish(stage_at(stage));
      Instructions::wait_for_copies<0>();
      __syncthreads();
      if (start + STAGE_KEYS < keys) copies.start(operands, stage_at(stage ^ 1), batch, start + STAGE_KEYS, keys);
      Instructions::commit_copies();
      if (!has_rows || count <= 0) continue;

      const SharedAddress tiles = stage_at(stage);
      Scores scores = {};
      auto own = [&](int r, int i) -> float& { return scores[r / 2 * KEYS / 2 + register_of(r, i)]; };
      multiply_keys(scores, queries + warp_m * KEY_PITCH, tiles + split * KEYS * KEY_PITCH, count);
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
        for (int i = 0; i < KEYS / 4; i += Score::HAS_MASK ? Score::LANES : 1) {
          if constexpr (Score::HAS_MASK) score.apply(batch, live_row(r), key_vector(i), &own(r, i), fetched[r][i / Score::LANES]);
          else own(r, i) = score.unmasked(batch, live_row(r), own(r, i));
        }
      if (count < KEYS) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS * KEYS / 4; ++i)
          if (i / OWN_ROWS / 2 * 8 + i / OWN_ROWS % 2 >= count - pair) own(i % OWN_ROWS, i / OWN_ROWS) = minus_infinity;
      }
      const float scale = Score::HAS_MASK ? 1 : score.scale();
      float tops[OWN_ROWS];
      softmax.find_tops(tops, scores, scale);
      softmax.rise(tops, [&](int r, float decay) {
#pragma unroll
        for (int i = 0; i < N / 4; ++i) outputs[r / 2][register_of(r, i)] *= decay;
      });
      softmax.weigh(scores, scale);
      multiply_values(outputs, scores, tiles + KEY_BYTES + split * KEYS * VALUE_PITCH, count);
    }
    Instructions::wait_for_copies<0>();  // of the queries, if there were no keys
    if constexpr (KEY_SPLITS > 1) return finish_splits(outputs, softmax.rows, batch, m0, warp_m, split);
    if (!has_rows) return;

#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) finish_query<N, Score>(epilogue, batch, row(r), outputs[r / 2], r % 2, softmax.rows[r]);
  }
};

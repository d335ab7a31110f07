// softmax(score(q k)) v on mma.sync, in memory that does not grow with the sequence. A block takes TILE_M queries of
// one head and goes through the keys KEYS at a time, keeping each row's running maximum and sum.
// The generated part supplies Element, chunk_of_query(), chunk_of_key(), chunk_of_value(), fetch_scores(), score(),
// the epilogue and the sizes.
#pragma once

constexpr int THREADS = 32 * WARPS, TILE_M = 16 * SLABS * WARPS, OWN_ROWS = 2 * SLABS;
constexpr int KEY_PITCH = 16 * KEY_CHUNKS + 16, VALUE_PITCH = 16 * VALUE_CHUNKS + 16;  // odd in chunks: no bank conflicts
constexpr int QUERY_BYTES = TILE_M * KEY_PITCH, KEY_BYTES = KEYS * KEY_PITCH, STAGE_BYTES = KEY_BYTES + KEYS * VALUE_PITCH;
constexpr int WIDTH = 16 * VALUE_CHUNKS / sizeof(Element);

using Scores = float[SLABS][KEYS / 2];
using Outputs = float[SLABS][WIDTH / 2];

// Rows from `count` on are zero.
template <int ROWS, int CHUNKS, class Source> DEVICE void copy_rows(SharedAddress to, Index first, Index count, Source source) {
#pragma unroll
  for (int start = 0; start < ROWS * CHUNKS; start += THREADS) {
    const int row = (start + threadIdx.x) / CHUNKS, chunk = (start + threadIdx.x) % CHUNKS;
    if (ROWS * CHUNKS % THREADS && row >= ROWS) continue;
    const Chunk from = source(op_min<Index>(first + row, count - 1), chunk);
    copy_chunk(to + (row * (CHUNKS + 1) + chunk) * 16, {from.address, first + row < count ? from.bytes : 0});
  }
}

DEVICE void multiply_keys(Scores& scores, SharedAddress queries, SharedAddress keys, int count) {
#pragma unroll
  for (int chunk = 0; chunk < KEY_CHUNKS; chunk += 2) {
    uint32 a[SLABS][4];
#pragma unroll
    for (int i = 0; i < SLABS; ++i) load_operand<Element>(a[i], queries + (16 * i + left_row()) * KEY_PITCH + (chunk + left_chunk()) * 16);
#pragma unroll
    for (int j = 0; j < KEYS / 16; ++j) {
      if (16 * j >= count) continue;
      uint32 b[4];
      load_operand<Element>(b, keys + (16 * j + right_row()) * KEY_PITCH + (chunk + right_chunk()) * 16);
#pragma unroll
      for (int i = 0; i < SLABS; ++i) {
        mma<Element, Element>(scores[i] + 8 * j, a[i], b[0], b[1]);
        mma<Element, Element>(scores[i] + 8 * j + 4, a[i], b[2], b[3]);
      }
    }
  }
}

// Sums are already laid out as a 16-bit left operand. For TF32 they are too, once the keys are taken in another order.
template <class T> DEVICE void multiply_values(Outputs& outputs, const Scores& weights, SharedAddress values, int count) {
  constexpr int DEPTH = 32 / sizeof(T);
#pragma unroll
  for (int k = 0; k < KEYS / DEPTH; ++k) {
    if (DEPTH * k >= count) continue;
    uint32 a[SLABS][4];
#pragma unroll
    for (int i = 0; i < SLABS; ++i)
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if constexpr (sizeof(T) == 2) a[i][r] = encode_pair<T>(weights[i][8 * k + 2 * r], weights[i][8 * k + 2 * r + 1]);
        else a[i][r] = to_tf32(bit_cast<uint32>(weights[i][4 * k + r % 2 * 2 + r / 2]));
      }
#pragma unroll
    for (int j = 0; j < WIDTH / 16; ++j) {
      uint32 b[4];
      if constexpr (sizeof(T) == 2) {
        load_matrices<true>(b, values + (16 * k + left_row()) * VALUE_PITCH + (2 * j + left_chunk()) * 16);
      } else {
        const SharedAddress own = values + (8 * k + threadIdx.x % 4 * 2) * VALUE_PITCH + (16 * j + threadIdx.x % 32 / 4) * 4;
#pragma unroll
        for (int r = 0; r < 4; ++r) b[r] = to_tf32(load_word(own + r % 2 * VALUE_PITCH + r / 2 * 32));
      }
#pragma unroll
      for (int i = 0; i < SLABS; ++i) mma<T, T>(outputs[i] + 8 * j, a[i], b[0], b[1]), mma<T, T>(outputs[i] + 8 * j + 4, a[i], b[2], b[3]);
    }
  }
}

template <class Combine> DEVICE float across_row(float x, Combine combine) {
  x = combine(x, bit_cast<float>(__shfl_xor_sync(~0u, bit_cast<uint32>(x), 1)));
  return combine(x, bit_cast<float>(__shfl_xor_sync(~0u, bit_cast<uint32>(x), 2)));
}

KERNEL(THREADS, 1) {
  const Sizes s(p);
  let_successor_start();
  const Index tiles = (s.rows() - 1) / TILE_M + 1, batch = Index(blockIdx.x) / tiles, m0 = Index(blockIdx.x) % tiles * TILE_M;
  const int warp_m = threadIdx.x / 32 * 16 * SLABS, pair = threadIdx.x % 4 * 2;
  auto row = [&](int own_row) { return m0 + warp_m + 8 * own_row + Index(threadIdx.x % 32 / 4); };
  auto live_row = [&](int own_row) { return op_min<Index>(row(own_row), s.rows() - 1); };
  wait_for_inputs();
  if (batch >= s.batches()) return;

  const SharedAddress queries = dynamic_shared_memory<QUERY_BYTES + 2 * STAGE_BYTES>();
  auto copy_keys = [&](Index first, int stage) {
    const SharedAddress to = queries + QUERY_BYTES + stage * STAGE_BYTES;
    if (first < s.keys()) {
      copy_rows<KEYS, KEY_CHUNKS>(to, first, s.keys(), [&](Index n, int chunk) { return chunk_of_key(p, s, batch, n, chunk); });
      copy_rows<KEYS, VALUE_CHUNKS>(to + KEY_BYTES, first, s.keys(), [&](Index n, int chunk) { return chunk_of_value(p, s, batch, n, chunk); });
    }
    commit_copies();
  };
  copy_rows<TILE_M, KEY_CHUNKS>(queries, m0, s.rows(), [&](Index m, int chunk) { return chunk_of_query(p, s, batch, m, chunk); });
  copy_keys(0, 0);

  const float minus_infinity = bit_cast<float>(0xff800000u);
  const bool has_rows = m0 + warp_m < s.rows();
  Outputs outputs = {};
  float largest[OWN_ROWS], totals[OWN_ROWS] = {};
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) largest[r] = minus_infinity;

#pragma unroll 1
  for (Index first = 0, stage = 0; first < s.keys(); first += KEYS, stage ^= 1) {
    if (first > 0) __syncthreads();
    copy_keys(first + KEYS, stage ^ 1);
    const int count = KEYS_ARE_WHOLE ? KEYS : op_min<Index>(KEYS, s.keys() - first);
    auto key_vector = [&](int i) {  // of the thread's i-th key in a row
      const int within = i / 2 * 8 + pair + i % 2;
      return (first + (KEYS_ARE_WHOLE || within < count ? within : 0)) / SCORE_LANES;
    };
    ScoreValues fetched[OWN_ROWS][KEYS / 4 / SCORE_LANES];
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < KEYS / 4; i += SCORE_LANES) fetched[r][i / SCORE_LANES] = fetch_scores(p, s, batch, live_row(r), key_vector(i));
    wait_for_copies<1>();
    __syncthreads();
    if (!has_rows) continue;

    const SharedAddress keys = queries + QUERY_BYTES + int(stage) * STAGE_BYTES;
    Scores scores = {};
    multiply_keys(scores, queries + warp_m * KEY_PITCH, keys, count);
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      auto own = [&](int i) -> float& { return scores[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2]; };
      float top = largest[r];
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) {
        if (i % SCORE_LANES == 0) score(p, s, batch, live_row(r), key_vector(i), &own(i), fetched[r][i / SCORE_LANES]);
        if (!KEYS_ARE_WHOLE && i / 2 * 8 + pair + i % 2 >= count) own(i) = minus_infinity;
        top = op_max(top, own(i));
      }
      top = across_row(top, op_max<float>);
      const float shift = top == minus_infinity ? 0 : top, decay = quick_exp(largest[r] - shift);
      largest[r] = top, totals[r] *= decay;
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) totals[r] += own(i) = quick_exp(own(i) - shift);
#pragma unroll
      for (int i = 0; i < WIDTH / 4; ++i) outputs[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2] *= decay;
    }
    multiply_values<Element>(outputs, scores, keys + KEY_BYTES, count);
  }
  if (!has_rows) return;

#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) {
    // The softmax of a row is NaN if all its scores are minus infinity (the total is 0), or if one is NaN or infinite.
    const float total = across_row(totals[r], [](float a, float b) { return a + b; }), scale = 1 / total;
    const bool is_zeroed = (ZEROES_EMPTY_ROWS && total == 0) || (ZEROES_NAN && total != total);
#pragma unroll
    for (int band = 0; band < WIDTH / (4 * LANES); ++band) {
      const Index vector = 4 * band + threadIdx.x % 4;
      float values[LANES];
      take_vector<false>(values, outputs[r / 2], r % 2, band);
#pragma unroll
      for (int i = 0; i < LANES; ++i) values[i] = is_zeroed ? 0 : values[i] * scale;
      if (vector * LANES < s.columns() && row(r) < s.rows())
        finish(p, s, batch, row(r), vector, values, fetch_columns(p, s, batch, vector), fetch_elements(p, s, batch, row(r), vector));
    }
  }
}

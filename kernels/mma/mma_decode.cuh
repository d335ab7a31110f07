// Attention for few queries on mma.sync, whose time is that of reading the keys and values. A block takes up to 16
// queries and one of SPLITS runs of the keys. Its warps take turns at 16 keys, each with stages of its own, so they meet
// only to merge. With one split that gives the result, and otherwise a partial one for merge_splits.cuh.
//
// Operands has keys(), query(), chunk_of_key() and chunk_of_value(). NewKeys and NewValues write a cache's new entries
// before they are read: they have SIZE, count(), position() and write(). Partials has row(), as in merge_splits.cuh.
#pragma once
#include "merge_splits.cuh"
#include "mma_attention.cuh"

template <class Tile, class Operands, class Score, class Epilogue, class NewKeys, class NewValues, class Partials> struct MmaDecode {
  Operands operands;
  Score score;
  Epilogue epilogue;
  NewKeys new_keys;
  NewValues new_values;
  Partials partials;

  struct Slab { static constexpr int THREADS = 32, WARPS_M = 1, SLABS = 1, KEYS = 16, KEY_SPLITS = 1; };
  using Warp = MmaAttention<Slab, Operands, Score, Epilogue>;
  using Element = typename Operands::Element;
  static constexpr int THREADS = Tile::THREADS, WARPS = THREADS / 32, STAGES = Tile::STAGES, SPLITS = Tile::SPLITS;
  static constexpr int KEYS = Slab::KEYS, ROUND = WARPS * KEYS, ROWS = Tile::ROWS, OWN_ROWS = ROWS > 8 ? 2 : 1, N = Warp::N;
  static constexpr int WARP_BYTES = STAGES * Warp::STAGE_BYTES, RESULT_PITCH = 4 * (N + 8);
  static_assert(ROWS * RESULT_PITCH <= WARP_BYTES);

  // Copies those of a step's keys and values that are wanted.
  template <class Wanted> DEVICE void copy_keys(SharedAddress stages, int stage, Index batch, Index first, Index end, Wanted is_wanted) {
    const SharedAddress to = stages + stage * Warp::STAGE_BYTES;
    auto is_row_wanted = [&](int row) { return is_wanted(first + row); };
    typename Warp::template StageCopies<KEYS, 32> copies;
    if (first < end) copies.start(operands, to, batch, first, end, is_row_wanted), copies.finish(to, is_row_wanted);
    Instructions::commit_copies();
  }

  DEVICE void compute_queries(SharedAddress to, Index batch, Index m0, int rows) {
    constexpr int WORDS = 4 * Warp::KEY_CHUNKS, PER_WORD = 4 / sizeof(Element);
#pragma unroll 1
    for (int item = threadIdx.x; item < 16 * WORDS; item += THREADS) {
      const int row = item / WORDS, d = item % WORDS * PER_WORD;
      uint32 word = 0;
      if (row < rows && d < Operands::HEAD_SIZE) {
        const float low = operands.query(batch, m0 + row, d);
        if constexpr (PER_WORD == 1) word = bit_cast<uint32>(low);
        else word = encode_pair<Element>(low, Operands::HEAD_SIZE % 2 && d + 1 == Operands::HEAD_SIZE ? 0 : operands.query(batch, m0 + row, d + 1));
      }
      store_word(to + row * Warp::KEY_PITCH + item % WORDS * 4, word);
    }
  }

  template <class Entries> static DEVICE Index first_written(Entries entries, Index batch, Index otherwise) {
#pragma unroll 1
    for (Index i = 0; i < entries.count(); ++i) otherwise = op_min<Index>(otherwise, entries.position(batch, i));
    return otherwise;
  }

  // A block writes the entries in its run, and the outer ones also those beyond. Blocks with other queries write the same.
  template <class Entries> static DEVICE void write_entries(Entries entries, Index batch, int split, Index span, int thread) {
#pragma unroll 1
    for (Index item = thread % THREADS; item < entries.count() * Entries::SIZE; item += THREADS) {
      const Index i = item / Entries::SIZE, position = entries.position(batch, i);
      if ((split == 0 || position >= split * span) && (split == SPLITS - 1 || position < (split + 1) * span))
        entries.write(batch, i, item % Entries::SIZE);
    }
  }

  DEVICE void run() {
    const Index tiles = (epilogue.rows() - 1) / 16 + 1, unit = Index(blockIdx.x / SPLITS), batch = unit / tiles, m0 = unit % tiles * 16;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so that the compiler knows it is the same in all threads
    const int split = blockIdx.x % SPLITS, rows = op_min<Index>(ROWS, epilogue.rows() - m0), pair = threadIdx.x % 4 * 2;
    auto own_row = [&](int r) { return 8 * r + int(threadIdx.x % 32 / 4); };
    auto live_row = [&](int r) { return m0 + op_min(own_row(r), rows - 1); };
    wait_for_inputs();
    if (batch >= epilogue.batches()) return;

    const Index keys = operands.keys(), span = op_max<Index>(ROUND, (keys + SPLITS * KEYS - 1) / (SPLITS * KEYS) * KEYS);
    const Index begin = split * span + warp * KEYS, end = op_min<Index>(keys, (split + 1) * span);
    const SharedAddress queries = dynamic_shared_memory<Tile::SHARED_BYTES>(), memory = queries + Warp::QUERY_BYTES;
    const SharedAddress stages = memory + warp * WARP_BYTES;

    // The old keys are on their way while the queries and the new entries are computed, each by other warps.
    const Index old_keys = first_written(new_keys, batch, first_written(new_values, batch, end));
    auto is_new = [&](Index n) { return n >= old_keys && n < end; };
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) copy_keys(stages, stage, batch, begin + stage * ROUND, end, [&](Index n) { return !is_new(n); });
    compute_queries(queries, batch, m0, rows);
    write_entries(new_keys, batch, split, span, threadIdx.x + THREADS / 2);
    write_entries(new_values, batch, split, span, threadIdx.x + THREADS / 4);
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < STAGES && old_keys < end; ++stage) {
      const Index first = begin + stage * ROUND;
      if (first < end && first + KEYS > old_keys) copy_keys(stages, stage, batch, first, end, is_new), Instructions::wait_for_copies<0>();
    }

    const float minus_infinity = FragmentSoftmax::minus_infinity();
    typename Warp::Outputs outputs = {};
    FragmentSoftmax softmax[OWN_ROWS];
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) softmax[r] = {minus_infinity, 0};

    int stage = 0;
#pragma unroll 1
    for (Index first = begin; first < end; first += ROUND, stage = (stage + 1) % STAGES) {
      auto key = [&](int i) { return first + i / 2 * 8 + pair + i % 2; };  // the thread's i-th in a row
      auto key_vector = [&](int i) { return op_min<Index>(key(i), end - 1) / Score::LANES; };
      typename Score::ScoreValues fetched[OWN_ROWS][KEYS / 4 / Score::LANES];
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
        for (int i = 0; i < KEYS / 4; i += Score::LANES) fetched[r][i / Score::LANES] = score.fetch_scores(batch, live_row(r), key_vector(i));
      Instructions::wait_for_copies<STAGES - 1>();
      __syncwarp();

      const SharedAddress tile = stages + stage * Warp::STAGE_BYTES;
      typename Warp::Scores scores = {};
      Warp::multiply_keys(scores, queries, tile, KEYS);
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) {
        auto own = [&](int i) -> float& { return scores[register_of(r, i)]; };
#pragma unroll
        for (int i = 0; i < KEYS / 4; i += Score::LANES) score.apply(batch, live_row(r), key_vector(i), &own(i), fetched[r][i / Score::LANES]);
        float top = softmax[r].largest;
#pragma unroll
        for (int i = 0; i < KEYS / 4; ++i) top = op_max(top, own(i) = key(i) < end ? own(i) : minus_infinity);
        const float decay = softmax[r].rise_to(FragmentSoftmax::largest_of(top)), shift = softmax[r].shift();
#pragma unroll
        for (int i = 0; i < KEYS / 4; ++i) softmax[r].total += own(i) = quick_exp(own(i) - shift);
#pragma unroll
        for (int i = 0; i < N / 4; ++i) outputs[0][register_of(r, i)] *= decay;
      }
      Warp::multiply_values(outputs, scores, tile + Warp::KEY_BYTES, KEYS);
      __syncwarp();
      copy_keys(stages, stage, batch, first + STAGES * ROUND, end, [](Index) { return true; });
    }

    // No copy is under way any more, so each warp leaves its results in its stages.
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      const float total = FragmentSoftmax::across_sharers(softmax[r].total, [](float a, float b) { return a + b; });
      if (own_row(r) >= rows) continue;
      const SharedAddress to = stages + own_row(r) * RESULT_PITCH;
#pragma unroll
      for (int i = 0; i < N / 4; ++i) store_word(to + 4 * (i / 2 * 8 + pair + i % 2), bit_cast<uint32>(outputs[0][register_of(r, i)]));
      if (pair == 0) store_word(to + 4 * N, bit_cast<uint32>(softmax[r].largest)), store_word(to + 4 * N + 4, bit_cast<uint32>(total));
    }
    __syncthreads();

#pragma unroll 1
    for (int item = threadIdx.x; item < rows * (N / 2); item += THREADS) {
      const int row = item / (N / 2), vector = item % (N / 2);
      const auto merged = PartialAttention<1>::template merge<WARPS>([&](int from) {
        auto word = [&](int i) { return bit_cast<float>(load_word(memory + from * WARP_BYTES + row * RESULT_PITCH + 4 * i)); };
        return PartialAttention<1>{{word(N), word(N + 1)}, {word(2 * vector), word(2 * vector + 1)}};
      });
      if constexpr (SPLITS == 1) merged.template finish<Score>(epilogue, batch, m0 + row, vector, true);
      else merged.template save<N>(partials.row(batch, m0 + row, split), vector);
    }
  }
};

// A block's part of reductions whose rows it shares: ROWS rows, at one chunk of their positions.
//
// The rows lie side by side in a tile of VECTORS vectors, and each thread keeps one vector, at every so many positions.
// A vector has SLOTS runs of lanes, each within one row and with a total of its own. Totals merge in a fixed order.
#pragma once
#include "collective.cuh"

// The count, the mean and the sum of squared deviations. While values are added, they are measured from the first one,
// which keeps the digits of values that lie far from zero. settle() moves that origin to the mean, as merge() needs.
template <class T> struct Moments {
  T part0[1], part1[1], part2[1], offsets;

  static DEVICE Moments identity(const Arguments&) { return {}; }

  // `place` counts a vector's values, so that only its first is tested.
  DEVICE void add(int place, T value, const Arguments&) {
    if (place == 0 && part0[0] == 0) part1[0] = value;
    const T offset = value - part1[0];
    part0[0] += 1, offsets += offset, part2[0] += offset * offset;
  }

  // Merges wait for each other, and a full division would be most of each. An error in the last place costs no digit.
  static DEVICE T over_count(T x, T count) {
    if constexpr (is_same<T, float>) return quick_div(x, count);
    else return x / count;
  }

  DEVICE void settle() {
    const T shift = part0[0] == 0 ? 0 : over_count(offsets, part0[0]);
    part1[0] += shift, part2[0] = op_max(part2[0] - offsets * shift, part2[0] - part2[0] == 0 ? T(0) : part2[0]), offsets = 0;
  }

  DEVICE void merge(const Moments& other, const Arguments&) {
    const T count = part0[0] + other.part0[0], distance = other.part1[0] - part1[0];
    const T shift = part0[0] == 0 ? distance : distance * over_count(other.part0[0], count);
    part2[0] += other.part2[0] + shift * part0[0] * distance, part1[0] += shift, part0[0] = count;
  }
};

template <class Tile> struct SharedRows {
  static constexpr int THREADS = Tile::THREADS, VECTORS = Tile::VECTORS, SLOTS = Tile::SLOTS, ROWS = Tile::ROWS;
  static constexpr int SIDE = THREADS / VECTORS, SLOTS_A_ROW = VECTORS * SLOTS / ROWS;
  static constexpr int TEAM = ROWS <= 8 ? 32 : ROWS <= 16 ? 16 : ROWS <= 32 ? 8 : ROWS <= 64 ? 4 : 1;  // threads that merge a row

  const Arguments& p;
  const Index chunks, chunk, unit, tile, batch;

  DEVICE SharedRows(const Arguments& p, Index blocks_a_unit, Index chunks)
      : p(p), chunks(chunks), chunk(blockIdx.x % blocks_a_unit), unit(blockIdx.x / blocks_a_unit), tile(unit % Tile::TILES), batch(unit / Tile::TILES) {}

  DEVICE Index vector() const { return tile * VECTORS + Index(threadIdx.x % VECTORS); }
  DEVICE Index first() const { return chunk * SIDE + Index(threadIdx.x / VECTORS); }
  DEVICE bool has_positions() const { return THREADS % VECTORS == 0 || threadIdx.x < SIDE * VECTORS; }

  template <class Total> struct Bits { uint32 words[sizeof(Total) / 4]; };  // all of them, so that no padding is left unwritten

  template <class Total> DEVICE void clear(Total (&totals)[SLOTS]) const {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) totals[slot] = Total::identity(p);
  }

  // Calls use(row, total) with the merger of entry(row, i) for each i under `count`. Rows start at warp `first_warp`.
  template <class Total, class Entry, class Use> DEVICE void merge(Index count, Entry entry, Use use, int first_warp = 0) const {
#pragma unroll 1
    for (int first_row = 0; first_row < ROWS; first_row += THREADS / TEAM) {
      const int row = first_row + (threadIdx.x + THREADS - first_warp * 32 % THREADS) % THREADS / TEAM;
      Total total = Total::identity(p);
#pragma unroll 4
      for (Index i = threadIdx.x % TEAM; i < (row < ROWS ? count : 0); i += TEAM) total.merge(entry(row, i), p);
#pragma unroll
      for (int distance = 1; distance < TEAM; distance *= 2)
        total.merge(shuffle_words(total, [=](uint32 word) { return __shfl_xor_sync(~0u, word, distance); }), p);
      if (row < ROWS && threadIdx.x % TEAM == 0) use(row, total);
    }
  }

  template <class Total, class Use> DEVICE void merge_block(const Total (&totals)[SLOTS], uint32* memory, Use use) const {
    Bits<Total>* entries = reinterpret_cast<Bits<Total>*>(memory);
    __syncthreads();  // an earlier total may still be read there
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) entries[threadIdx.x * SLOTS + slot] = bit_cast<Bits<Total>>(totals[slot]);
    __syncthreads();
    auto entry = [&](int row, Index i) { return bit_cast<Total>(entries[(i / SLOTS_A_ROW * ROWS + row) * SLOTS_A_ROW + i % SLOTS_A_ROW]); };
    merge<Total>(SIDE * SLOTS_A_ROW, entry, use);
  }

  template <class Total> DEVICE void merge_threads(const Total (&totals)[SLOTS], uint32* memory, Total (&rows)[ROWS]) const {
    merge_block(totals, memory, [&](int row, const Total& total) { rows[row] = total; });
  }

  template <class Total> DEVICE void save_chunk(const Total (&totals)[SLOTS], uint32* memory, uint32* partials) const {
    Bits<Total>* saved = reinterpret_cast<Bits<Total>*>(partials) + unit * ROWS * chunks + chunk;
    merge_block(totals, memory, [&](int row, const Total& total) { saved[row * chunks] = bit_cast<Bits<Total>>(total); });
  }

  // With few rows, totals of different `number` fall to different warps, whose loads then overlap.
  template <class Total> DEVICE void merge_chunks(const uint32* partials, Total (&rows)[ROWS], int number) const {
    const Bits<Total>* saved = reinterpret_cast<const Bits<Total>*>(partials) + unit * ROWS * chunks;
    auto entry = [&](int row, Index i) { return bit_cast<Total>(saved[row * chunks + i]); };
    merge<Total>(chunks, entry, [&](int row, const Total& total) { rows[row] = total; }, number * ((ROWS * TEAM + 31) / 32));
  }

  // Gives each of the thread's slots the total of its row.
  template <class Total> DEVICE void take(Total (&totals)[SLOTS], const Total (&rows)[ROWS]) const {
    __syncthreads();
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) totals[slot] = rows[(threadIdx.x % VECTORS * SLOTS + slot) / SLOTS_A_ROW];
  }
};

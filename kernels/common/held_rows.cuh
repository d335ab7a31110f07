// A block's part of reductions whose rows stay in its threads' registers, from the first pass to the stores.
//
// The ROWS rows lie side by side in a tile of VECTORS vectors, and the block takes SIDE positions at once. A vector has
// SLOTS runs of lanes, each within one row. A team of adjacent threads merges each row's totals, in a fixed order.
#pragma once
#include "collective.cuh"

template <class Tile> struct HeldRows {
  static constexpr int VECTORS = Tile::VECTORS, SLOTS = Tile::SLOTS, ROWS = Tile::ROWS, SIDE = Tile::SIDE, TEAM = Tile::TEAM;
  static constexpr int SLOTS_A_ROW = VECTORS * SLOTS / ROWS, ENTRIES = SIDE * SLOTS_A_ROW;

  static DEVICE int rank() { return blockIdx.x % Tile::CLUSTER; }
  static DEVICE Index tile() { return blockIdx.x / Tile::CLUSTER % Tile::TILES; }
  static DEVICE Index batch() { return blockIdx.x / Tile::CLUSTER / Tile::TILES; }
  static DEVICE Index vector() { return tile() * VECTORS + Index(threadIdx.x % VECTORS); }

  // Spare threads repeat others' loads, which saves a branch at each position.
  static DEVICE bool is_spare() { return Tile::THREADS > SIDE * VECTORS && threadIdx.x >= SIDE * VECTORS; }
  static DEVICE Index first() { return rank() * SIDE + (is_spare() ? 0 : threadIdx.x / VECTORS); }

  static DEVICE bool warp_has_teams() { return threadIdx.x / 32 * 32 < ROWS * TEAM; }
  static DEVICE bool is_in_team() { return threadIdx.x < ROWS * TEAM; }
  static DEVICE bool leads_team() { return is_in_team() && threadIdx.x % TEAM == 0; }
  static DEVICE int team_row() { return is_in_team() ? threadIdx.x / TEAM : 0; }

  // Returns the block's total of a row to that row's team. Each type of total has its own memory, and is merged once.
  template <class Total> static DEVICE Total merge(const Total (&totals)[SLOTS], const Arguments& p) {
    SHARED Total entries[ROWS][ENTRIES | 1];
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const unsigned place = threadIdx.x % VECTORS * SLOTS + slot;
      if (!is_spare()) entries[place / SLOTS_A_ROW][threadIdx.x / VECTORS * SLOTS_A_ROW + place % SLOTS_A_ROW] = totals[slot];
    }
    __syncthreads();
    Total total = Total::identity(p);
    if (!warp_has_teams()) return total;
#pragma unroll
    for (int start = 0; start < ENTRIES; start += TEAM)
      if (const int i = start + threadIdx.x % TEAM; start + TEAM <= ENTRIES || i < ENTRIES) total.merge(entries[team_row()][i], p);
    combine_parts<Tile::THREADS, TEAM, 1>(total, p);
    return total;
  }

  // Gives each of the thread's slots the value that its row's team has left.
  template <class T> static DEVICE void take(T (&values)[SLOTS], const T (&of_rows)[ROWS]) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) values[slot] = of_rows[(threadIdx.x % VECTORS * SLOTS + slot) / SLOTS_A_ROW];
  }
};

// Merges the totals of held rows across a cluster. Each team sends its total to every block, and adds up what arrives.
// A block stays until all that is sent to it has arrived, so the end needs no barrier.
#pragma once
#include "held_rows.cuh"
#include "hopper.cuh"

template <class Tile, int TOTALS> struct ClusterRows {
  using Own = HeldRows<Tile>;
  uint64 arrivals[TOTALS];  // an mbarrier for each total

  // The whole cluster calls this before any merge.
  DEVICE void prepare() {
    if (threadIdx.x == 0) {
#pragma unroll
      for (int number = 0; number < TOTALS; ++number) barrier_init(shared_address(arrivals + number), 1);
      publish_barriers();
    }
    cluster_sync();
  }

  template <class Total> DEVICE void merge(Total& total, int number, const Arguments& p) {
    constexpr int QUADS = (sizeof(Total) + 15) / 16;
    struct alignas(16) Parcel { Total total; };
    struct Words { uint32 all[4 * QUADS]; };
    SHARED Parcel parcels[Tile::ROWS][Tile::CLUSTER];
    if (!Own::warp_has_teams()) return;
    const uint32 barrier = shared_address(arrivals + number), place = shared_address(&parcels[Own::team_row()][Own::rank()]);
    if (threadIdx.x == 0) arrive_expecting(barrier, sizeof(parcels));
    const Words own = bit_cast<Words>(Parcel{total});
#pragma unroll
    for (int start = 0; start < Tile::CLUSTER; start += Tile::TEAM) {
      const int peer = start + threadIdx.x % Tile::TEAM;
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad)
        if (Own::is_in_team() && peer < Tile::CLUSTER) send_to_peer(in_peer(place + 16 * quad, peer), in_peer(barrier, peer), own.all + 4 * quad);
    }
    __syncwarp();
    wait_phase(barrier, 0);
    total = parcels[Own::team_row()][0].total;
#pragma unroll
    for (int peer = 1; peer < Tile::CLUSTER; ++peer) total.merge(parcels[Own::team_row()][peer].total, p);
  }
};

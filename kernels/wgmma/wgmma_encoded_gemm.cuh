// WgmmaGemm for encoded weights. The producer is a whole warpgroup: one thread copies A by TMA, and all fetch codes into
// registers, DEPTH steps at a time, and decode them into the ring. The consumers are WgmmaGemm's.
//
// Operands has steps(), stored_columns(), weights(), map_of_a() and copy_a().
#pragma once
#include "tile_decoder.cuh"
#include "wgmma_gemm.cuh"

template <class Tile, class Operands, class Epilogue> struct WgmmaEncodedGemm {
  Operands operands;
  Epilogue epilogue;

  using Gemm = WgmmaGemm<Tile, Operands, Epilogue>;
  using Schedule = typename Gemm::Schedule;
  using Pipeline = typename Gemm::Pipeline;
  static constexpr int DEPTH = Tile::DEPTH, STAGES = Tile::STAGES, CONSUMER_WARPS = 8;
  static constexpr bool PING_PONG = Tile::PING_PONG;
  static_assert(Tile::THREADS == 384 && Gemm::CLUSTER == 1);

  DEVICE void produce(const Schedule& schedule, const Pipeline& pipe, bool copies_a) {
    const TensorMap* a = operands.map_of_a();
    const int steps = operands.steps();
    TileDecoder<typename Operands::Weights, Tile::N, 4> decoders[DEPTH];
    typename Gemm::Cursor at(0);
#pragma unroll 1
    for (int round = 0; schedule.has(round); ++round) {
      const auto tile = schedule.tile(round);
      auto fetch = [&](int first, int i) {
        if (steps % DEPTH == 0 || first + i < steps) decoders[i].fetch(operands.weights(), tile.n, operands.stored_columns(), int64(first) + i);
      };
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) fetch(0, i);
      if (round == 0) wait_for_inputs();
#pragma unroll 1
      for (int first = 0; first < steps; first += DEPTH) {
#pragma unroll
        for (int i = 0; i < DEPTH; ++i, at.advance()) {
          if (steps % DEPTH != 0 && first + i >= steps) break;
          const uint32 stage = pipe.stage(at.stage), full = pipe.full(at.stage);
          wait_phase(pipe.empty(at.stage), at.phase ^ 1);
          if (copies_a && is_elected()) {
            arrive_expecting(full, Gemm::A_BYTES);
            operands.copy_a(a, {stage, full}, 0, tile.m, first + i);
          }
          decoders[i].put(first + i, [&](int offset, const uint32* words) { store_16_bytes(stage + Gemm::A_BYTES + offset, words); });
          publish_to_wgmma();
          __syncwarp();
          if (threadIdx.x % 32 == 0) arrive(full);
        }
#pragma unroll
        for (int i = 0; i < DEPTH; ++i)
          if (first + DEPTH < steps) fetch(first + DEPTH, i);
      }
    }
  }

  DEVICE void run() {
    const Schedule schedule(epilogue);
    const Pipeline pipe = {aligned_shared_memory(), Gemm::barriers_address(), 0, int(operands.steps())};
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (!schedule.has(0)) return wait_for_inputs();

    if (warp == 0 && is_elected()) {
      for (int i = 0; i < STAGES; ++i) barrier_init(pipe.full(i), 1 + 4), barrier_init(pipe.empty(i), PING_PONG ? 4 : CONSUMER_WARPS);
      if (PING_PONG) barrier_init(pipe.turn(0), 4), barrier_init(pipe.turn(1), 4);
      publish_barriers();
    }
    __syncthreads();

    if (warp >= CONSUMER_WARPS) {
      give_up_registers<Tile::PRODUCER_REGISTERS>();
      produce(schedule, pipe, warp == CONSUMER_WARPS);
    } else {
      claim_registers<Tile::CONSUMER_REGISTERS>();
      Gemm gemm = {operands, epilogue};
      const int warpgroup = warp / 4;
      wait_for_inputs();
      for (int round = PING_PONG ? warpgroup : 0; schedule.has(round); round += 1 + PING_PONG) {
        if constexpr (Epilogue::LANES == 1) gemm.compute_unaligned_tile(pipe, schedule.tile(round), warpgroup, round);
        else gemm.compute_tile(pipe, schedule.tile(round), warpgroup, round);
      }
    }
  }
};

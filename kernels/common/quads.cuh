// What a GEMM keeps for one row of an epilogue that may sum along it. Four adjacent threads, a quad, have each band of
// a row, and share that work. So the whole warp must make every call, and a quad with the same row and band.
// A thread past the last column has a share of its row's sums too. A row past the end repeats the last.
#pragma once
#include "scalar.cuh"

DEVICE float quad_sum(float x) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) x += bit_cast<float>(__shfl_xor_sync(~0u, bit_cast<uint32>(x), distance));
  return x;
}

template <class Epilogue, bool = Epilogue::USES_QUADS> struct EpilogueRow {
  DEVICE void fetch(Epilogue&, Index, Index) {}
  DEVICE void sum(Epilogue&, Index, Index) {}

  template <class... Values> DEVICE void finish(Epilogue& epilogue, bool is_live, Index batch, Index m, Index n, const Values&... values) {
    if (is_live) epilogue.finish(batch, m, n, values...);
  }
};

template <class Epilogue> struct EpilogueRow<Epilogue, true> {
  typename Epilogue::RowParts parts;
  typename Epilogue::RowValues row;

  static DEVICE Index inside(Epilogue& epilogue, Index m) { return op_min<Index>(m, epilogue.rows() - 1); }

  DEVICE void fetch(Epilogue& epilogue, Index batch, Index m) {
    if (Epilogue::FETCHES_AHEAD) parts = epilogue.fetch_row(batch, inside(epilogue, m));
  }

  DEVICE void sum(Epilogue& epilogue, Index batch, Index m) {
    m = inside(epilogue, m);
    row = epilogue.sum_row(batch, m, Epilogue::FETCHES_AHEAD ? parts : epilogue.fetch_row(batch, m));
  }

  template <class... Values> DEVICE void finish(Epilogue& epilogue, bool is_live, Index batch, Index m, Index n, const Values&... values) {
    epilogue.finish(batch, is_live ? m : 0, is_live ? n : 0, values..., row, is_live);
  }
};

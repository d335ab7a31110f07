// The epilogue for an N that no vector divides, such as a vocabulary's. A thread's own columns would make many partial
// writes to each sector, so the warp's threads exchange their accumulators until they run along the result's memory.
#pragma once

// For a result whose rows are adjacent in memory, as an NCHW image's pixels are. Each thread takes one row, and has
// four of each eight columns once it has swapped half its sums with its neighbour.
template <int COLUMNS, class Epilogue, class Accumulator>
DEVICE void finish_by_rows(Epilogue epilogue, Index batch, Index m, Index n, const Accumulator* accumulators) {
  const int thread = threadIdx.x % 32;
  const bool is_lower = thread % 2, has_row = m + thread / 4 + 8 * is_lower < epilogue.rows();
  const Index row = has_row ? m + thread / 4 + 8 * is_lower : 0;
#pragma unroll
  for (int band = 0; band < COLUMNS / 32; ++band) {
    auto column = [&](int i) { return n + thread % 4 / 2 * 4 + 32 * band + i / 4 * 8 + i % 4; };
    typename Epilogue::ColumnValues columns[16];
    typename Epilogue::ElementValues elements[16];
    Accumulator values[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Index at = op_min<Index>(column(i), epilogue.columns() - 1);
      columns[i] = epilogue.fetch_columns(batch, at), elements[i] = epilogue.fetch_elements(batch, row, at);
    }
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const int i = pair / 2 * 4 + pair % 2;
      const Accumulator upper = accumulators[16 * band + i], lower = accumulators[16 * band + i + 2];
      const auto other = bit_cast<Accumulator>(__shfl_xor_sync(~0u, bit_cast<uint32>(is_lower ? upper : lower), 1));
      values[i] = is_lower ? other : upper, values[i + 2] = is_lower ? lower : other;
    }
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (has_row && column(i) < epilogue.columns()) epilogue.finish(batch, row, column(i), values + i, columns[i], elements[i]);
  }
}

// The sums pass through shared memory, and each thread takes one column.
template <int WARPS, int COLUMNS, class Epilogue, class Accumulator>
DEVICE void finish_by_columns(Epilogue epilogue, Index batch, Index m, Index n, const Accumulator* accumulators) {
  alignas(8) SHARED Accumulator tiles[WARPS][8][40];
  const int thread = threadIdx.x % 32;
  auto& tile = tiles[threadIdx.x / 32];
#pragma unroll
  for (int band = 0; band < COLUMNS / 32; ++band) {
    const bool has_column = n + 32 * band + thread < epilogue.columns();
    const Index column = has_column ? n + 32 * band + thread : 0;
    const auto columns = epilogue.fetch_columns(batch, column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) store<2>(&tile[thread / 4][8 * i + thread % 4 * 2], accumulators + 16 * band + 4 * i + 2 * half);
      __syncwarp();
      Accumulator values[8];
      typename Epilogue::ElementValues elements[8];
#pragma unroll
      for (int r = 0; r < 8; ++r)
        values[r] = tile[r][thread], elements[r] = epilogue.fetch_elements(batch, op_min<Index>(m + 8 * half + r, epilogue.rows() - 1), column);
#pragma unroll
      for (int r = 0; r < 8; ++r)
        if (has_column && m + 8 * half + r < epilogue.rows()) epilogue.finish(batch, m + 8 * half + r, column, values + r, columns, elements[r]);
    }
  }
}

// Finishes 16 rows from `m` and COLUMNS columns from `n`. The whole warp must call this.
template <int WARPS, int COLUMNS, class Epilogue, class Accumulator>
DEVICE void finish_unaligned_rows(Epilogue epilogue, Index batch, Index m, Index n, const Accumulator* accumulators) {
  if constexpr (Epilogue::IS_PLANAR) finish_by_rows<COLUMNS>(epilogue, batch, m, n, accumulators);
  else finish_by_columns<WARPS, COLUMNS>(epilogue, batch, m, n, accumulators);
}

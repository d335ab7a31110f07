// A GEMM of up to 16 rows with constant weights, whose time is that of reading them. The weights are mma.sync's 16-row
// operand and the rows its 8-column one. They go from memory straight to registers, the first of them while earlier
// kernels still run. A block takes GROUPS groups of 16 columns. Its warps take turns along K, each with
// LOADS steps in flight, and at the end add up their sums in a fixed order.
//
// If STAGED, the block first computes all of A into shared memory, by a prologue that may sum along the rows, as a norm
// does. Otherwise each thread reads the octets of A that it needs.
//
// Tile has the constants. Operands has the weights, fetch_constants(), fetch_inputs(), add_terms() and octet_of_a(), in
// which k counts octets. onnxgpu/codegen/epilogue describes Epilogue.
#pragma once
#include "packed_weights.cuh"

template <class Tile, class Operands, class Epilogue> struct FewRowsGemm {
  Operands operands;
  Epilogue epilogue;

  using Element = typename Operands::Element;
  using Weights = typename Operands::Weights;
  using ConstantValues = typename Operands::ConstantValues;
  static constexpr int THREADS = Tile::THREADS, WARPS = THREADS / 32, LOADS = Tile::LOADS, GROUPS = Tile::GROUPS;
  static constexpr int ROWS = Operands::MOST_ROWS, STEPS = Operands::STEPS, TOTALS = Operands::TOTALS;
  static constexpr int LANES = Epilogue::LANES, ROW_GROUPS = (ROWS + 7) / 8, TILE_N = 16 * GROUPS;
  static constexpr int ROUNDS = (STEPS + WARPS * LOADS - 1) / (WARPS * LOADS), OCTETS = 8 * STEPS;
  static constexpr int OWN_OCTETS = Tile::STAGED ? (OCTETS + THREADS - 1) / THREADS : 1;  // of each row, in the prologue
  static constexpr int OWN_RESULTS = (ROWS * TILE_N / LANES + THREADS - 1) / THREADS;
  static_assert(LANES <= 2, "only two adjacent columns are stored side by side");

  using StagedRows = Octet<Element>[ROWS][Tile::STAGED ? OCTETS + 4 : 1];  // padded, so that two rows' banks differ

  // Rows past the end repeat the last one, and their results are dropped.
  DEVICE int live_row(int row) { return ROWS == 1 ? 0 : int(op_min<Index>(row, epilogue.rows() - 1)); }
  static DEVICE bool is_in_a(int octet) { return Operands::OCTETS == OCTETS || octet < Operands::OCTETS; }
  static DEVICE int octet_in_prologue(int i) { return threadIdx.x + i * THREADS; }
  static DEVICE int clamped(int octet) { return octet < Operands::OCTETS ? octet : 0; }

  static DEVICE Octet<Element> operand_of(const float (&values)[8]) {
    Octet<Element> octet;
#pragma unroll
    for (int i = 0; i < 2 * int(sizeof(Element)); ++i)
      if constexpr (is_same<Element, float>) octet.items[i] = rounded_to_tf32(values[i]);
      else octet.items[i] = encode_pair<Element>(values[2 * i], values[2 * i + 1]);
    return octet;
  }

  DEVICE Octet<Element> octet_of_a(int row, int k, const ConstantValues& constants, const typename Operands::InputValues& inputs, const float* totals) {
    if constexpr (Operands::IS_AS_STORED) {
      return bit_cast<Octet<Element>>(inputs.item0);
    } else {
      float values[8] = {};
      operands.octet_of_a(row, k, constants, inputs, totals, values);
      return operand_of(values);
    }
  }

  DEVICE void stage_a(StagedRows& staged, const ConstantValues (&constants)[OWN_OCTETS]) {
    typename Operands::InputValues inputs[ROWS][OWN_OCTETS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int i = 0; i < OWN_OCTETS; ++i) inputs[row][i] = operands.fetch_inputs(live_row(row), clamped(octet_in_prologue(i)));

    float totals[ROWS][TOTALS + 1] = {};
    SHARED float warp_totals[TOTALS + 1][ROWS][WARPS];
#pragma unroll
    for (int number = 0; number < TOTALS; ++number) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        float total = 0;
#pragma unroll
        for (int i = 0; i < OWN_OCTETS; ++i)
          if (const int k = octet_in_prologue(i); k < Operands::OCTETS)
            operands.add_terms(number, live_row(row), k, constants[i], inputs[row][i], totals[row], total);
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) total += bit_cast<float>(__shfl_xor_sync(~0u, bit_cast<uint32>(total), distance));
        if (threadIdx.x % 32 == 0) warp_totals[number][row][threadIdx.x / 32] = total;
      }
      __syncthreads();
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) totals[row][number] += warp_totals[number][row][warp];
    }

#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int i = 0; i < OWN_OCTETS; ++i)
        if (const int k = octet_in_prologue(i); k < OCTETS)
          staged[row][k] = is_in_a(k) ? octet_of_a(live_row(row), k, constants[i], inputs[row][i], totals[row]) : Octet<Element>{};
    __syncthreads();
  }

  DEVICE Octet<Element> read_a(const StagedRows& staged, int row, int k) {
    if constexpr (Tile::STAGED) return staged[row < ROWS ? row : 0][k];
    else return is_in_a(k) ? octet_of_a(live_row(row), k, {}, operands.fetch_inputs(live_row(row), k), nullptr) : Octet<Element>{};
  }

  // The column that is stored in a place: see Packing in onnxgpu/codegen/product.py.
  static DEVICE Index column_at(Index place) {
    constexpr int LANES = Operands::PACKED_LANES;
    const int within = place % (4 * LANES);
    return place - within + within % 8 / 2 * LANES + within / 8 * 2 + within % 2;
  }

  // Groups past the end repeat the first, and their results are dropped.
  static DEVICE int64 group_of(int fragment) {
    const int64 group = int64(blockIdx.x) * GROUPS + fragment;
    return Operands::STORED_GROUPS % GROUPS == 0 || group < Operands::STORED_GROUPS ? group : 0;
  }

  DEVICE void run() {
    const int warp = threadIdx.x / 32, thread = threadIdx.x % 32;
    auto step_of = [&](int round, int i) { return (round * LOADS + i) * WARPS + warp; };
    auto has_step = [&](int step) { return STEPS % (WARPS * LOADS) == 0 || step < STEPS; };
    typename Weights::Fragment fragments[LOADS][GROUPS];
    auto fetch = [&](int round, int i) {
      if (!has_step(step_of(round, i))) return;
#pragma unroll
      for (int f = 0; f < GROUPS; ++f)
        operands.weights().fetch(fragments[i][f], group_of(f), int64(step_of(round, 0)) + i * WARPS, thread);
    };
    ConstantValues constants[OWN_OCTETS];
#pragma unroll
    for (int i = 0; i < OWN_OCTETS; ++i) constants[i] = operands.fetch_constants(clamped(octet_in_prologue(i)));
#pragma unroll
    for (int i = 0; i < LOADS; ++i) fetch(0, i);
    wait_for_inputs();

    auto row_of = [&](int i) { return int(threadIdx.x + i * THREADS) * LANES / TILE_N; };
    auto place_of = [&](int i) { return int(threadIdx.x + i * THREADS) * LANES % TILE_N; };
    auto column_of = [&](int i) { return column_at(Index(blockIdx.x) * TILE_N + place_of(i)); };
    auto is_live = [&](int i) { return row_of(i) < ROWS && row_of(i) < epilogue.rows() && column_of(i) < epilogue.columns(); };
    typename Epilogue::ColumnValues columns[OWN_RESULTS];
    typename Epilogue::ElementValues elements[OWN_RESULTS];
#pragma unroll
    for (int i = 0; i < OWN_RESULTS; ++i)
      if (is_live(i)) columns[i] = epilogue.fetch_columns(0, column_of(i) / LANES), elements[i] = epilogue.fetch_elements(0, row_of(i), column_of(i) / LANES);

    SHARED StagedRows staged;
    if constexpr (Tile::STAGED) stage_a(staged, constants);

    float sums[GROUPS][ROW_GROUPS][4] = {};
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        if (!has_step(step_of(round, i))) break;
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          Octet<Element> a[ROW_GROUPS];  // K is permuted alike in both operands, so a thread takes adjacent elements
#pragma unroll
          for (int g = 0; g < ROW_GROUPS; ++g) a[g] = read_a(staged, 8 * g + thread / 4, 8 * step_of(round, i) + 4 * part + thread % 4);
#pragma unroll
          for (int f = 0; f < GROUPS; ++f) {
            const auto upper = Weights::octet(fragments[i][f], part, 0), lower = Weights::octet(fragments[i][f], part, 1);
#pragma unroll
            for (int w = 0; w < 2 * int(sizeof(Element)); w += 2) {
              const uint32 weights[4] = {upper.items[w], lower.items[w], upper.items[w + 1], lower.items[w + 1]};
#pragma unroll
              for (int g = 0; g < ROW_GROUPS; ++g) Instructions::mma<Element, Element>(sums[f][g], weights, a[g].items[w], a[g].items[w + 1]);
            }
          }
        }
        if (round + 1 < ROUNDS) fetch(round + 1, i);
      }
    }

    SHARED float partials[WARPS][ROWS][16 * GROUPS + 4];
#pragma unroll
    for (int f = 0; f < GROUPS; ++f)
#pragma unroll
      for (int j = 0; j < 4 * ROW_GROUPS; ++j)
        if (const int row = j / 4 * 8 + thread % 4 * 2 + j % 2; row < ROWS) partials[warp][row][16 * f + j % 4 / 2 * 8 + thread / 4] = sums[f][j / 4][j % 4];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN_RESULTS; ++i) {
      if (!is_live(i)) continue;
      float totals[LANES] = {};
#pragma unroll
      for (int from = 0; from < WARPS; ++from)
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) totals[lane] += partials[from][row_of(i)][place_of(i) + lane];
      epilogue.finish(0, row_of(i), column_of(i) / LANES, totals, columns[i], elements[i]);
    }
  }
};

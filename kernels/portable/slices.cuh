// How the portable kernels bring an operand into shared memory. A block is SIDE by SIDE threads, and a slice is WIDTH
// rows or columns of an operand by SLICE_K along K. It waits in registers as it was loaded, so that its loads overlap
// the arithmetic.
//
// A Reader has fetch_vectors(), which loads what a vector of LANES elements needs, and elements(), which computes them.
// Vectors lie along K if IS_K_MAJOR, and that position counts vectors.
#pragma once

constexpr int SIDE = 16;
template <class T> constexpr int SLICE_K = sizeof(T) > 4 ? 8 : 16;

// A thread's share of a slice. Adjacent threads run along the axis that is contiguous in memory.
//
// With REPEATS_EDGE, the last vector across stands in for those beyond it. With FILLS_K, no slice reaches past the end of K.
template <class T, int WIDTH, class Reader, int K = SLICE_K<T>, bool REPEATS_EDGE = false, bool FILLS_K = false> struct Slice {
  static constexpr bool IS_K_MAJOR = Reader::IS_K_MAJOR;
  static constexpr int LANES = Reader::LANES, THREADS = SIDE * SIDE, VECTORS = WIDTH * K / LANES;
  static constexpr int COUNT = (VECTORS + THREADS - 1) / THREADS, RUN = (IS_K_MAJOR ? K : WIDTH) / LANES;
  static constexpr int ACROSS_LANES = IS_K_MAJOR ? 1 : LANES, K_LANES = IS_K_MAJOR ? LANES : 1;
  static_assert(THREADS % RUN == 0);

  typename Reader::VectorValues values[COUNT];
  bool is_inside[COUNT];
  Index first, last, k;

  static DEVICE int run_of(int i) { return threadIdx.x / RUN + i * (THREADS / RUN); }
  static DEVICE int across(int i) { return IS_K_MAJOR ? run_of(i) : threadIdx.x % RUN * LANES; }
  static DEVICE int along_k(int i) { return IS_K_MAJOR ? threadIdx.x % RUN * LANES : run_of(i); }
  static DEVICE bool has(int i) { return VECTORS % THREADS == 0 || threadIdx.x + i * THREADS < VECTORS; }
  DEVICE Index across_position(int i) const {
    const Index position = Index(Unsigned<Index>(first) / ACROSS_LANES) + across(i) / ACROSS_LANES;
    return REPEATS_EDGE ? op_min(position, Index(Unsigned<Index>(last) / ACROSS_LANES)) : position;
  }
  DEVICE Index k_position(int i) const { return Index(Unsigned<Index>(k) / K_LANES) + along_k(i) / K_LANES; }

  // Loads the slice that starts at (first_across, first_k). What lies beyond either limit is otherwise zero.
  DEVICE void fetch(Reader reader, Index batch, Index first_across, Index limit, Index first_k, Index k_limit) {
    first = first_across, last = limit - 1, k = first_k;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      is_inside[i] = has(i) && (REPEATS_EDGE || first + across(i) < limit) && (FILLS_K || k + along_k(i) < k_limit);
      values[i] = {};
      if (is_inside[i]) values[i] = reader.fetch_vectors(batch, across_position(i), k_position(i));
    }
  }

  template <int PITCH> DEVICE void put(Reader reader, Index batch, T (*tile)[PITCH]) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      T elements[LANES] = {};
      if (is_inside[i]) reader.elements(batch, across_position(i), k_position(i), values[i], elements);
      if (!has(i)) continue;
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) tile[along_k(i) + lane * IS_K_MAJOR][across(i) + lane * !IS_K_MAJOR] = elements[lane];
    }
  }
};

// What attention on any tensor cores does with its accumulators, in which four adjacent threads share a query.
#pragma once
#include "fragments.cuh"
#include "online_softmax.cuh"

using FragmentSoftmax = OnlineSoftmax<float, 4, true>;

constexpr float TOLERATED_RISE = 4;  // of a score over its row's shift, which saves most rescalings

// The softmax of a thread's own rows, from step to step. A step's accumulators, slab after slab, are
// the scores but for a positive `scale`. The whole warp must call its functions.
template <int ROWS> struct RunningSoftmax {
  static constexpr float NEAR = 1024;  // up to which a shift may be scaled apart from the scores, at no cost in digits
  FragmentSoftmax rows[ROWS];
  bool is_far = false, is_settled = false;  // the second: whether every row has a shift that is near

  DEVICE RunningSoftmax() {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) rows[r] = {FragmentSoftmax::minus_infinity(), 0};
  }

  // Finds the largest of the thread's own scores in each row.
  template <int COUNT> static DEVICE void find_tops(float (&tops)[ROWS], const float (&scores)[COUNT], float scale) {
    constexpr int OWN_KEYS = COUNT / ROWS;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const float* own = scores + r / 2 * 2 * OWN_KEYS;
      float even = own[register_of(r, 0)], odd = own[register_of(r, 1)];
#pragma unroll
      for (int i = 2; i < OWN_KEYS; i += 2) even = op_max(even, own[register_of(r, i)]), odd = op_max(odd, own[register_of(r, i + 1)]);
      tops[r] = op_max(even, odd) * scale;
    }
  }

  // Raises the shifts if a score is too far over its own, and returns whether it has. shrink(row, factor) is for the outputs.
  template <class Shrink> DEVICE bool rise(const float (&tops)[ROWS], Shrink shrink) {
    bool has_risen = false;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) has_risen |= !(tops[r] - TOLERATED_RISE <= rows[r].largest);
    if (!__any_sync(~0u, has_risen)) return false;
    bool has_far_row = false;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      shrink(r, rows[r].rise_to(FragmentSoftmax::largest_of(op_max(tops[r], rows[r].largest))));
      has_far_row |= fabsf(rows[r].shift()) > NEAR;
    }
    is_far = __any_sync(~0u, has_far_row);
    return true;
  }

  // Turns the scores into weights, as a rule with one multiply-add and one power of 2 each.
  template <int COUNT> DEVICE void weigh(float (&scores)[COUNT], float scale) {
    float totals[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) totals[r] = rows[r].total;
    if (is_far) subtract_shifts(scores, scale);
    exponentiate(scores, totals, scores, scale);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) rows[r].total = totals[r];
  }

  // Does all of the above, and encodes the weights in pairs. Unless it `expects_rise`, it first tries the shifts as they
  // are, which saves looking for the tops, and keeps the result unless a row's sum shows that a weight may be too large.
  template <class Element, int COUNT, class Shrink>
  DEVICE void weigh_hopefully(uint32 (&weights)[COUNT / 2], float (&scores)[COUNT], float scale, bool expects_rise, Shrink shrink) {
    constexpr float LARGEST_SUM = 4096;
#pragma unroll 1
    for (bool is_careful = expects_rise || !is_settled;; is_careful = true) {
      if (is_careful) {
        float tops[ROWS];
        find_tops(tops, scores, scale);
        rise(tops, shrink);
        bool lacks_score = false;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) lacks_score |= rows[r].largest == FragmentSoftmax::minus_infinity();
        is_settled = !__any_sync(~0u, is_far || lacks_score);
        if (is_far) subtract_shifts(scores, scale);
      }
      float powers[COUNT], sums[ROWS] = {};
      exponentiate(powers, sums, scores, scale);
#pragma unroll
      for (int i = 0; i < COUNT / 2; ++i) weights[i] = encode_pair<Element>(powers[2 * i], powers[2 * i + 1]);
      bool is_too_large = false;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) is_too_large |= !(sums[r] <= LARGEST_SUM);
      if (__any_sync(~0u, is_too_large && !is_careful)) continue;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) rows[r].total += sums[r];
      return;
    }
  }

  template <int COUNT> static DEVICE int row_of(int i) { return i / (2 * COUNT / ROWS) * 2 + i / 2 % 2; }

  template <int COUNT> DEVICE void subtract_shifts(float (&scores)[COUNT], float scale) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) scores[i] = rounded_product(scores[i], scale) - rows[row_of<COUNT>(i)].shift();
  }

  template <int COUNT> DEVICE void exponentiate(float (&weights)[COUNT], float (&sums)[ROWS], const float (&scores)[COUNT], float scale) {
    float offsets[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) offsets[r] = is_far ? 0 : -LOG2_E * rows[r].shift();
    const float factor = is_far ? LOG2_E : scale * LOG2_E;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[row_of<COUNT>(i)] += weights[i] = quick_exp2(scores[i] * factor + offsets[row_of<COUNT>(i)]);
  }

  // A product that is not fused with what follows, so that the largest score minus its shift is 0.
  static DEVICE float rounded_product(float a, float b) {
#ifdef __CUDACC_RTC__
    return __fmul_rn(a, b);
#else
    return a * b;
#endif
  }
};

// Turns a vector of a row's products into scores. `place` gives the accumulator of each lane.
template <class Score, class Place>
DEVICE void apply_score(Score score, Index batch, Index row, Index vector, float* scores, Place place, const typename Score::ScoreValues& fetched) {
  float lanes[Score::LANES];
#pragma unroll
  for (int lane = 0; lane < Score::LANES; ++lane) lanes[lane] = scores[place(lane)];
  score.apply(batch, row, vector, lanes, fetched);
#pragma unroll
  for (int lane = 0; lane < Score::LANES; ++lane) scores[place(lane)] = lanes[lane];
}

// Normalises the N outputs of one of a thread's two own rows, and hands them to the epilogue.
template <int N, class Score, class Epilogue>
DEVICE void finish_query(Epilogue epilogue, Index batch, Index row, const float* outputs, int half, FragmentSoftmax softmax) {
  constexpr int LANES = Epilogue::LANES;
  const auto normalised = softmax.normaliser<Score>();
  constexpr int BANDS = (N - 1) / (4 * LANES) + 1;
  float padded[2 * LANES * BANDS];
#pragma unroll
  for (int i = 0; i < 2 * LANES * BANDS; ++i) padded[i] = i < N / 2 ? outputs[i] : 0;
  float values[BANDS][LANES];  // all are gathered before any branch, so that their shuffles overlap
#pragma unroll
  for (int band = 0; band < BANDS; ++band) take_vector<false>(values[band], padded, half, band);
  if (row >= epilogue.rows()) return;
#pragma unroll
  for (int band = 0; band < BANDS; ++band) {
    const Index vector = 4 * band + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < LANES; ++i) values[band][i] = normalised(values[band][i]);
    if (vector * LANES < epilogue.columns())
      epilogue.finish(batch, row, vector, values[band], epilogue.fetch_columns(batch, vector), epilogue.fetch_elements(batch, row, vector));
  }
}

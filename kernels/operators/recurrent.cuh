// The time loop of a recurrent layer. A block takes one direction of one sequence through all its steps, so blocks
// never meet. With a QUANTISED state, whose scale spans the batch, a block takes all the sequences of its direction.
// recurrent_layer.cuh describes what is generated. The weights are [direction][WIDTH][gate][PITCH].
//
// Thread t owns the units t, t + THREADS and so on, and alone touches their states. Threads share only the workspace.
#pragma once
#include "collective.cuh"
#include "recurrent_layer.cuh"

struct Workspace {
  Sum vector[PITCH];                  // what the weights multiply
  Sum partials[PARTS][GATES][PITCH];  // each over every PARTS-th element of the vector
};
static_assert(sizeof(Workspace) == sizeof(Sum) * WORKSPACE);

// The vector's product with the gates from FIRST up to LAST. Adjacent threads read adjacent weights.
template <int FIRST, int LAST> DEVICE void multiply(const Arguments& p, Index direction, Workspace& work) {
  constexpr int VECTORS = (LAST - FIRST) * PITCH / LANES;
  __syncthreads();  // the vector is complete, and the last step's partials have been read
  for (int item = threadIdx.x; item < PARTS * VECTORS; item += THREADS) {
    const int part = item / VECTORS, column = FIRST * PITCH + item % VECTORS * LANES;
    Sum totals[LANES] = {};
#pragma unroll 8
    for (int k = part; k < WIDTH; k += PARTS) {
      const auto factors = load<LANES>(weights(p) + (direction * WIDTH + k) * (GATES * PITCH) + column);
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) totals[lane] += work.vector[k] * Sum(factors[lane]);
    }
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) work.partials[part][column / PITCH][column % PITCH + lane] = totals[lane];
  }
  __syncthreads();  // the partials are complete, and the vector has been read
}

// The values of one unit, once the first READY gates have their products.
template <int READY>
DEVICE UnitValues gather(const Arguments& p, const Sizes& s, const Workspace& work, Value scale, Index direction,
                         Index row, Index time, int unit) {
  UnitValues values = {};
#pragma unroll
  for (int gate = 0; gate < READY; ++gate) {
    values.projected[gate] = projected_at(p, s, direction, row, time)[gate * WIDTH + unit];
    Sum total = 0;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) total += work.partials[part][gate][unit];
    values.recalled[gate] = Value(total) * scale;
  }
#pragma unroll
  for (int k = 0; k < STATES; ++k) values.states[k] = states(p)[state_offset(s, k, direction, row) + unit];
  return values;
}

// DynamicQuantizeLinear, with the zero point already taken off.
struct Quantiser {
  Value low = 0, high = 0;
  DEVICE void merge(const Quantiser& other, const Arguments&) { low = op_min(low, other.low), high = op_max(high, other.high); }
  DEVICE Value scale() const { return QUANTISED && high != low ? (high - low) / 255 : 1; }
  DEVICE Sum operator()(Value x) const {
    if constexpr (!QUANTISED) return x;
    const Value zero = op_rint(-low / scale());
    return Sum(to_integer<int32>(op_min(op_max(op_rint(x / scale()), -zero), 255 - zero)));
  }
};

KERNEL(THREADS, 1) {
  const Sizes s(p);
  let_successor_start();
  wait_for_inputs();
  const Index block = blockIdx.x, direction = block % DIRECTIONS;
  if (block >= s.blocks()) return;
  const Index first_row = QUANTISED ? 0 : block / DIRECTIONS, end_row = QUANTISED ? s.batch() : first_row + 1;
  SHARED Either<IN_SHARED, Workspace, Sum>::type nearby;
  Workspace& work = IN_SHARED ? *reinterpret_cast<Workspace*>(&nearby) : reinterpret_cast<Workspace*>(spill(p))[block];

  Index longest = 0;
  for (Index row = first_row; row < end_row; ++row) {
    const Index length = length_of(p, s, row);
    longest = op_max(longest, length);
    for (int unit = threadIdx.x; unit < WIDTH; unit += THREADS) {
      for (int k = 0; k < STATES; ++k) {
        const Index at = state_offset(s, k, direction, row) + unit;
        states(p)[at] = length ? initial(p)[at] : 0;
      }
      clear_after(p, s, direction, row, length, unit);
    }
  }

  for (Index step = 0; step < longest; ++step) {
    Quantiser quantiser;
    if constexpr (QUANTISED) {
      for (Index row = first_row; row < end_row; ++row) {
        const Value* hidden = states(p) + state_offset(s, 0, direction, row);
        if (step < length_of(p, s, row))
          for (int unit = threadIdx.x; unit < WIDTH; unit += THREADS) quantiser.merge({hidden[unit], hidden[unit]}, p);
      }
      combine_parts<THREADS, THREADS, 1>(quantiser, p);
    }

    for (Index row = first_row; row < end_row; ++row) {
      const Index length = length_of(p, s, row), time = time_of(direction, step, length);
      if (step >= length) continue;
      const Value* hidden = states(p) + state_offset(s, 0, direction, row);
      for (int unit = threadIdx.x; unit < WIDTH; unit += THREADS) work.vector[unit] = quantiser(hidden[unit]);
      multiply<0, EARLY_GATES>(p, direction, work);

      if constexpr (EARLY_GATES < GATES) {
        for (int unit = threadIdx.x; unit < WIDTH; unit += THREADS)
          work.vector[unit] = CellFunctions::relay(p, s, direction, unit, gather<EARLY_GATES>(p, s, work, 1, direction, row, time, unit));
        multiply<EARLY_GATES, GATES>(p, direction, work);
      }

      for (int unit = threadIdx.x; unit < WIDTH; unit += THREADS) {
        Value next[STATES];
        CellFunctions::advance(p, s, direction, unit, gather<GATES>(p, s, work, quantiser.scale(), direction, row, time, unit), next);
#pragma unroll
        for (int k = 0; k < STATES; ++k) states(p)[state_offset(s, k, direction, row) + unit] = next[k];
        if constexpr (WRITES_SEQUENCE) store<1>(sequence(p) + state_offset(s, time, direction, row) + unit, next);
      }
    }
  }
}

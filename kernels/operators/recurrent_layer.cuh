// What both kernels for the time loop of a recurrent layer know of it.
//
// The generated part supplies CellFunctions (relay and advance), length_of, Sizes::steps and batch, and the buffers
//   projected [time][row][direction][gate][WIDTH]    weights, in each kernel's own order
//   sequence  [time][direction][row][WIDTH]          initial, states  [state][direction][row][WIDTH]
#pragma once

DEVICE Index state_offset(const Sizes& s, Index state, Index direction, Index row) {
  return ((state * DIRECTIONS + direction) * s.batch() + row) * WIDTH;
}

DEVICE const Value* projected_at(const Arguments& p, const Sizes& s, Index direction, Index row, Index time) {
  return projected(p) + ((time * s.batch() + row) * DIRECTIONS + direction) * (GATES * WIDTH);
}

DEVICE Index time_of(Index direction, Index step, Index length) { return direction < FIRST_REVERSED ? step : length - 1 - step; }

// Past its length, a sequence is zero.
DEVICE void clear_after(const Arguments& p, const Sizes& s, Index direction, Index row, Index length, int unit) {
  const Value zero = 0;
  for (Index time = length; WRITES_SEQUENCE && time < s.steps(); ++time) store<1>(sequence(p) + state_offset(s, time, direction, row) + unit, &zero);
}

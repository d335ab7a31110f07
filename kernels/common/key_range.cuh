// The keys that a block of attention looks at. Operands and Score count keys from `first`, and no others are read.
#pragma once

struct KeySpan { int first, end; };

struct KeyRange {
  Index first, count;

  // ptxas serialises wgmma in a loop that may be skipped.
  DEVICE void assume_not_empty() const {
#ifdef __CUDACC_RTC__
    __builtin_assume(count > 0);
#endif
  }
};

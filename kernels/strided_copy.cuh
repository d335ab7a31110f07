// Gathers a caller's strided array into dense memory. Axes run innermost first, and strides are in bytes.
#include "platform.cuh"

constexpr int MOST_AXES = 32;

struct Arguments {
  const uint8* from;
  uint8* to;
  int64 count, item_bytes, rank, extents[MOST_AXES], strides[MOST_AXES];
};

KERNEL(256, 1) {
  const int64 item = int64(blockIdx.x) * 256 + threadIdx.x;
  if (item >= p.count) return;
  int64 rest = item, offset = 0;
  for (int axis = 0; axis < p.rank; rest /= p.extents[axis++]) offset += rest % p.extents[axis] * p.strides[axis];
  for (int byte = 0; byte < p.item_bytes; ++byte) p.to[item * p.item_bytes + byte] = p.from[offset + byte];
}

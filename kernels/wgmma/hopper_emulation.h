// The instructions of hopper.cuh on the host device. They are slow, and serve to test those kernels without a GPU.
//
// Whatever is asynchronous happens as late as it may, so that a missing wait shows. A copy spoils its destination at once
// and lands when its barrier is waited for. A wgmma reads shared memory and writes its sums when its group is waited for.
// Fences do nothing, so one that is missing does not show.
#pragma once
#include "shared_addresses.h"

// The form that onnxgpu/devices/host/tensor_maps.py writes. Axes run innermost first.
struct TensorMap {
  uint8* base;
  int64 strides[5];
  uint32 extents[5];
  int16 box[5], steps[5], lower_corner[5], upper_corner[5];
  uint8 rank, swizzle, is_tf32, is_im2col, padding[16];
};
static_assert(sizeof(TensorMap) == 128);

struct Mbarrier {
  uint32 address, count, pending, phase, events;
  int bytes;
};

// Something on its way to a block's shared memory. `land` writes it, from `map` and `words` or from `source`.
struct Delivery {
  Destination to;
  uint32 bytes;
  void (*land)(const Delivery&);
  const void* source;
  int words[8];
};

struct WarpProduct {  // a warp's 16 rows of a wgmma
  void (*compute)(const WarpProduct&);
  uint64 a, b;
  uint32 columns, group;
  bool adds, a_is_in_registers, a_is_m_major, b_is_n_major;
  void* sums[32];
  uint32 a_words[32][4];
};

struct HopperState {
  static constexpr unsigned MOST_BARRIERS = 256, MOST_DELIVERIES = 8192, MOST_PRODUCTS = 128;
  struct Counts {
    unsigned barriers, deliveries, spare_registers, products_done[MOST_FIBRES / 32];
    struct { unsigned products, groups, registers; } threads[MOST_FIBRES];
    Meeting named[16];
  } counts;
  Mbarrier barriers[MOST_BARRIERS];
  Delivery deliveries[MOST_DELIVERIES];
  WarpProduct products[MOST_FIBRES / 32][MOST_PRODUCTS];
};
static_assert(sizeof(HopperState) <= sizeof(BlockState::hopper));

static HopperState& hopper(uint32 rank = state->rank) {
  BlockState& block = state_of(rank);
  HopperState& own = reinterpret_cast<HopperState&>(block.hopper);
  if (!block.uses_hopper) own.counts = {}, block.uses_hopper = true;
  return own;
}

DEVICE uint32 cluster_rank() { return state->rank; }
DEVICE uint32 in_peer(uint32 address, uint32 rank) { return rank << RANK_SHIFT | (address & OFFSET_MASK); }
DEVICE void cluster_sync() { meet(state_of(0).cluster, "the cluster's barrier"); }
DEVICE bool is_elected() { return __syncwarp(), threadIdx.x % 32 == 0; }

static Meeting& named_barrier(int name, int threads) {
  if (name < 1 || name > 15 || threads % 32) fail("a named barrier is not one of 1 to 15, or is not for whole warps");
  __syncwarp();  // a warp counts as a whole, so none of its threads may arrive twice before another has once
  Meeting& meeting = hopper().counts.named[name];
  if (meeting.arrived && meeting.expected != threads) fail("threads disagree about a named barrier's count");
  return meeting.expected = threads, meeting;
}

DEVICE void named_sync(int name, int threads) { meet(named_barrier(name, threads), "a named barrier"); }

DEVICE void named_arrive(int name, int threads) {
  Meeting& meeting = named_barrier(name, threads);
  ++meeting.arrived, release_if_complete(meeting);
  __syncwarp();
}

// An mbarrier's own 8 bytes hold its place in the block's list.
DEVICE void barrier_init(uint32 barrier, int count) {
  HopperState& own = hopper();
  if (own.counts.barriers == own.MOST_BARRIERS) fail("the block has more mbarriers than are emulated");
  own.barriers[shared_at<uint64>(barrier) = own.counts.barriers++] = {barrier, uint32(count), uint32(count)};
}

static Mbarrier& mbarrier_at(uint32 address) {
  const uint64 place = *reinterpret_cast<uint64*>(cluster_bytes_at(address, 8, 8));
  HopperState& owner = hopper(address >> RANK_SHIFT);
  if (place >= owner.counts.barriers || owner.barriers[place].address != address) fail("an mbarrier is not initialised");
  return owner.barriers[place];
}

static void update_barrier(uint32 address, uint32 arrivals, int expected_bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  if (arrivals > barrier.pending) fail("an mbarrier has more arrivals in one phase than its count");
  barrier.pending -= arrivals, barrier.bytes += expected_bytes, ++barrier.events;
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.count, barrier.phase ^= 1;
}

DEVICE void publish_barriers() {}
DEVICE void arrive_expecting(uint32 barrier, int bytes) { shared_at<uint64>(barrier), update_barrier(barrier, 1, bytes); }
DEVICE void arrive(uint32 barrier) { arrive_expecting(barrier, 0); }
DEVICE void arrive_in_peer(uint32 barrier, uint32 rank) { update_barrier(in_peer(barrier, rank), 1, 0); }

static void deliver_later(const Delivery& delivery, uint32 alignment) {
  if ((delivery.to.address ^ delivery.to.barrier) >> RANK_SHIFT) fail("a copy and its mbarrier are in different blocks");
  __builtin_memset(cluster_bytes_at(delivery.to.address, delivery.bytes, alignment), 0xff, delivery.bytes);
  ++mbarrier_at(delivery.to.barrier).events;
  HopperState& owner = hopper(delivery.to.barrier >> RANK_SHIFT);
  if (owner.counts.deliveries == owner.MOST_DELIVERIES) fail("the block has more copies in flight than are emulated");
  owner.deliveries[owner.counts.deliveries++] = delivery;
}

// Copies stop landing when the phase completes, so that a count of too few bytes shows.
static void wait_phase(uint32 address, uint32 parity) {
  shared_at<uint64>(address);
  HopperState& own = hopper();
  for (const Mbarrier& barrier = mbarrier_at(address); barrier.phase == (parity & 1);) {
    unsigned kept = 0;
    for (unsigned i = 0; i < own.counts.deliveries; ++i) {
      const Delivery& next = own.deliveries[i];
      if (next.to.barrier != address || barrier.pending || barrier.phase != (parity & 1)) own.deliveries[kept++] = next;
      else next.land(next), update_barrier(address, 0, -int(next.bytes));
    }
    own.counts.deliveries = kept;
    if (barrier.phase == (parity & 1)) await_change(barrier.events, barrier.pending ? "an mbarrier that lacks arrivals" : "an mbarrier whose bytes do not add up");
  }
}

static void land_words(const Delivery& sent) { __builtin_memcpy(cluster_bytes_at(sent.to.address, sent.bytes, 1), sent.words, sent.bytes); }

template <class T> DEVICE void send_to_peer(uint32 to, uint32 barrier, const T* four) {
  Delivery delivery = {{to, barrier}, 16, land_words};
  __builtin_memcpy(delivery.words, four, 16), deliver_later(delivery, 16);
}

template <class T> DEVICE void add_from_shared(T* four, uint32 from) {
  for (int i = 0; i < 4; ++i) four[i] += shared_at<T[4]>(from)[i];
}

DEVICE uint32 swizzled(uint32 address, uint32 width) { return width ? address ^ (address >> 3 & (width - 16)) : address; }

DEVICE const TensorMap* acquire_map(const TensorMap& map) { return &map; }
DEVICE const TensorMap* acquire_map(const TensorMap* map) { return map; }

DEVICE uint32 box_rows(const TensorMap& map) {
  uint32 rows = 1;
  for (int axis = 1; axis < (map.is_im2col ? 2 : map.rank); ++axis) rows *= map.box[axis];
  return rows;
}

// Calls visit(in_shared, in_global) for each element of a box, with a null pointer for one outside the tensor.
// `start` has the coordinates, and for im2col then the tap's offsets.
template <class Visit> static void visit_box(const TensorMap& map, uint32 address, const int* start, Visit visit) {
  const uint32 size = map.strides[0], rows = box_rows(map);
  uint8* const shared = cluster_bytes_at(address, rows * map.box[0] * size, 128);
  int64 at[5];
  for (int axis = 0; axis < map.rank; ++axis) at[axis] = start[axis];
  for (uint32 row = 0, next = address; row < rows; ++row) {
    uint8* global = map.base;
    for (int axis = 1; axis < map.rank && global; ++axis) {
      const int64 position = at[axis] + (map.is_im2col && axis < map.rank - 1 ? start[map.rank + axis - 1] : 0);
      global = uint64(position) < map.extents[axis] ? global + position * map.strides[axis] : nullptr;
    }
    for (int64 x = at[0]; x < at[0] + map.box[0]; ++x, next += size)
      visit(shared + int32(swizzled(next, map.swizzle) - address), global && uint64(x) < map.extents[0] ? global + x * size : nullptr);
    for (int axis = 1; axis < map.rank; ++axis) {
      const int64 end = map.is_im2col ? int64(map.extents[axis]) + map.upper_corner[axis] : int64(start[axis]) + map.box[axis];
      if ((at[axis] += map.steps[axis]) < end || axis == map.rank - 1) break;
      at[axis] = map.is_im2col ? map.lower_corner[axis] : start[axis];
    }
  }
}

static void land_box(const Delivery& copy) {
  const TensorMap& map = *static_cast<const TensorMap*>(copy.source);
  visit_box(map, copy.to.address, copy.words, [&](uint8* to, const uint8* from) {
    for (int i = 0; i < map.strides[0]; ++i) to[i] = from ? from[i] : 0;
    if (map.is_tf32) *reinterpret_cast<uint32*>(to) = to_tf32(*reinterpret_cast<uint32*>(to));
  });
}

template <class... Ints> static void copy_box(Destination to, const TensorMap* map, bool is_im2col, Ints... numbers) {
  const Delivery copy = {to, uint32(box_rows(*map) * map->box[0] * map->strides[0]), land_box, map, {int(numbers)...}};
  if (is_im2col != map->is_im2col || sizeof...(numbers) != (is_im2col ? 2 * map->rank - 2 : map->rank)) fail("a copy and its tensor map differ in mode or rank");
  if ((uint64(map->base) | copy.words[0] * map->strides[0]) % 16) fail("a box is misaligned in global memory");
  for (int axis = 1; is_im2col && axis < map->rank - 1; ++axis)
    if (copy.words[axis] < map->lower_corner[axis] || copy.words[axis] >= int64(map->extents[axis]) + map->upper_corner[axis])
      fail("an im2col copy starts outside its corners");
  deliver_later(copy, 128);
}

template <class... Ints> DEVICE void copy_tile(Destination to, const TensorMap* map, Ints... at) { copy_box(to, map, false, at...); }
template <class... Ints> DEVICE void copy_im2col(Destination to, const TensorMap* map, Ints... at) { copy_box(to, map, true, at...); }
template <class... Ints> DEVICE void prefetch_tile(const TensorMap*, Ints...) {}

// It reads both ends, so that AddressSanitizer sees a range that leaves its buffer.
DEVICE void prefetch_bytes(const volatile uint8* from, uint32 count) {
  if (count == 0 || (uint64(from) | count) % 16) fail("a prefetch is empty or misaligned");
  [[maybe_unused]] const uint8 ends = from[0] | from[count - 1];
}

template <class... Ints> DEVICE void multicast_tile(Destination to, const TensorMap* map, Ints... at) {
  for (uint32 rank = 0; rank < 2; ++rank) copy_tile({in_peer(to.address, rank), in_peer(to.barrier, rank)}, map, at...);
}

// Where a descriptor puts the element at a row or column `line`, and `k` along K.
template <class T> DEVICE T matrix_element(uint64 descriptor, bool is_k_major, uint32 line, uint32 k) {
  const uint32 start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  const uint32 width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0, along = (is_k_major ? k : line) * sizeof(T);
  const uint32 offset = !width       ? line / 8 * stride + k * sizeof(T) / 16 * leading + (is_k_major ? line : k) % 8 * 16 + along % 16
                        : is_k_major ? line / 8 * stride + line % 8 * width + along
                                     : along / width * leading + k / 8 * stride + k % 8 * width + along % width;
  const uint32 address = swizzled(start + offset, width);
  if (address - DYNAMIC_ORIGIN >= state->shared_bytes) fail("a wgmma reads outside the launch's dynamic shared memory");
  return *reinterpret_cast<const T*>(state->shared + address);
}

template <class Sum, class T> DEVICE Sum as_multiplied(T element) {
  if constexpr (is_same<T, float>) return bit_cast<float>(bit_cast<uint32>(element) & ~0x1fffu);
  else return decode(element);
}

template <class A, class B, class Sum> static void compute_product(const WarpProduct& product) {
  constexpr int K = 32 / sizeof(A), PER_WORD = 4 / sizeof(A);
  typedef Sum Vector __attribute__((vector_size(16)));
  Vector a[K][4];
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < K; ++k) {
      const uint32* word = &product.a_words[row % 8 * 4 + k / PER_WORD % 4][row / 8 + k / (K / 2) * 2];
      a[k][row / 4][row % 4] = as_multiplied<Sum>(product.a_is_in_registers ? reinterpret_cast<const A*>(word)[k % PER_WORD]
                                                  : matrix_element<A>(product.a, !product.a_is_m_major, threadIdx.x / 32 % 4 * 16 + row, k));
    }
  for (uint32 column = 0; column < product.columns; ++column) {
    Vector sums[4] = {};
    for (int k = 0; k < K; ++k) {
      const Sum b = as_multiplied<Sum>(matrix_element<B>(product.b, !product.b_is_n_major, column, k));
      sums[0] += a[k][0] * b, sums[1] += a[k][1] * b, sums[2] += a[k][2] * b, sums[3] += a[k][3] * b;
    }
    for (int row = 0; row < 16; ++row) {
      Sum& sum = static_cast<Sum*>(product.sums[row % 8 * 4 + column % 8 / 2])[column / 8 * 4 + row / 8 * 2 + column % 2];
      sum = (product.adds ? sum : 0) + sums[row / 4][row % 4];
      if constexpr (sizeof(A) == 1 && is_same<Sum, float>) sum = bit_cast<float>(bit_cast<uint32>(sum) & ~0x3ffu);  // float8's keep 14 bits
    }
  }
}

// One wgmma of 64 rows. `a` is a descriptor, or points to the thread's four words.
template <class A, class B, class Sum, class Left>
__attribute__((noinline)) void emulate_wgmma(Sum* d, Left a, uint64 b, bool adds, uint32 columns, bool b_is_n_major, bool a_is_m_major = false) {
  HopperState& own = hopper();
  auto& thread = own.counts.threads[threadIdx.x];
  if (threadIdx.x / 128 * 128 + 128 > state->threads) fail("a wgmma is not in a whole warpgroup");
  if (thread.products - own.counts.products_done[threadIdx.x / 32] == own.MOST_PRODUCTS) fail("a warp has more wgmmas in flight than are emulated");
  if (sizeof(A) != 2 && (a_is_m_major || b_is_n_major)) fail("wgmma transposes only 16-bit types");
  if (b >> 49 & 7) fail("a descriptor's base offset is not emulated");
  WarpProduct& product = own.products[threadIdx.x / 32][thread.products++ % own.MOST_PRODUCTS];
  product.compute = compute_product<A, B, Sum>, product.b = b, product.columns = columns, product.group = thread.groups, product.adds = adds;
  product.a_is_in_registers = !is_same<Left, uint64>, product.a_is_m_major = a_is_m_major, product.b_is_n_major = b_is_n_major;
  product.sums[threadIdx.x % 32] = d;
  if constexpr (is_same<Left, uint64>) product.a = a;
  else __builtin_memcpy(product.a_words[threadIdx.x % 32], a, 16);
}

// The first thread to leave the warp's meeting computes for all.
static void finish_products(uint32 pending_groups) {
  __syncwarp();
  HopperState& own = hopper();
  const auto& thread = own.counts.threads[threadIdx.x];
  for (unsigned& done = own.counts.products_done[threadIdx.x / 32]; done < thread.products; ++done) {
    const WarpProduct& product = own.products[threadIdx.x / 32][done % own.MOST_PRODUCTS];
    if (product.group + pending_groups >= thread.groups) break;
    product.compute(product);
  }
}

DEVICE void publish_to_wgmma() {}
DEVICE void wgmma_begin() {}
DEVICE void wgmma_commit() { ++hopper().counts.threads[threadIdx.x].groups; }
template <int PENDING> DEVICE void wgmma_wait() { finish_products(PENDING); }
template <class T, int COUNT> DEVICE void pin_registers(T (&)[COUNT]) {}

// A thread starts with as many registers as the launch bounds allow, and can claim only what others have given up.
static void set_registers(uint32 count, bool is_claim) {
  auto& counts = hopper().counts;
  const uint32 allowed = 512 / (((state->threads + 31) / 32 * state->blocks_per_sm + 3) / 4) / 8 * 8;
  unsigned& own = counts.threads[threadIdx.x].registers;
  if (own == 0) own = allowed < 256 ? allowed : 256;
  if (count % 8 || count < 24 || count > 256 || (is_claim ? count < own : count > own)) fail("setmaxnreg has a count that it cannot set");
  while (counts.spare_registers + own < count) await_change(counts.spare_registers, "setmaxnreg");
  counts.spare_registers += own - count, own = count;
}

template <int COUNT> DEVICE void give_up_registers() { set_registers(COUNT, false); }
template <int COUNT> DEVICE void claim_registers() { set_registers(COUNT, true); }

// The time loop of a recurrent layer whose weights stay on the chip. A cluster of CLUSTER blocks, which may be one, takes
// one direction of up to ROWS sequences through all their steps. Each block owns UNITS hidden units and their weights.
//
// A step has a product, in which the weights are mma.sync's A and the sequences the columns. A warp multiplies 16 units
// of every gate by one of PARTS parts of K, in SLICES of 32 bytes. Its first slices are in registers, the next in shared
// memory, and any others come from L2 each time. Then each thread advances CELLS cells, each one unit of one sequence,
// and the new hidden state goes to the shared memory of every block. A GRU that resets early does all that twice a step.
//
// A layer too wide for that is STEPWISE: a launch takes one step, from the states `initial` to `states`. Its CLUSTER
// blocks are then no cluster, so they may fill the GPU, and each reads the whole hidden state from memory.
//
// recurrent_layer.cuh describes what is generated. The weights are [direction][rank][warp][slice][gate][lane] fragments.
#pragma once
#include "hopper.cuh"
#include "recurrent_layer.cuh"

constexpr int WARPS = THREADS / 32, GROUPS = UNITS / 16, COLUMN_TILES = (ROWS + 7) / 8, CELLS = (ROWS * UNITS + THREADS - 1) / THREADS;
constexpr int PER_CHUNK = 16 / sizeof(Element), DEPTH = PARTS * SLICES * 2 * PER_CHUNK, HELD_SLICES = SLICES_IN_REGISTERS + SLICES_IN_SHARED;
constexpr int VECTOR_PITCH = (PARTS * SLICES | 1) * 2 * PER_CHUNK;  // an odd number of slices, so that rows fall in different banks
constexpr bool ROUNDS_TO_TF32 = is_same<Element, float> && !IS_EXACT, HAS_PEERS = CLUSTER > 1 && !STEPWISE;

using Fragment = Packed<uint32, 4>;

struct SharedMemory {
  Fragment weights[SLICES_IN_SHARED ? WARPS * SLICES_IN_SHARED * GATES * 32 : 1];
  Element vectors[2 - STEPWISE][ROWS][VECTOR_PITCH];  // what the weights multiply; a peer may fill one while the other is still read
  float partials[PARTS][GATES][ROWS][UNITS + 4];
  Element outgoing[CELLS * THREADS];
  uint64 filled[2];  // the barriers of the vectors
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

// Rounds the weights of a TF32 fragment, which the tensor cores would truncate.
DEVICE Fragment fetch_fragment(const Fragment* from) {
  Fragment fragment = *from;
#pragma unroll
  for (int i = 0; i < 4 && ROUNDS_TO_TF32; ++i) fragment.items[i] = to_tf32(fragment.items[i]);
  return fragment;
}

DEVICE Element as_operand(Value x) {
  if constexpr (ROUNDS_TO_TF32) x = bit_cast<float>(to_tf32(bit_cast<uint32>(x)));
  return encode<Element>(x);
}

// The two words of a slice of a vector that go with the thread's fragments.
DEVICE Packed<uint32, 2> words_of(const Element* vector, int slice) {
  return load<2>(reinterpret_cast<const uint32*>(vector) + (threadIdx.x / 32 / GROUPS * SLICES + slice) * 8 + threadIdx.x % 4 * 2);
}

DEVICE float& partial_of(SharedMemory& memory, int gate, int row, bool is_lower) {
  return memory.partials[threadIdx.x / 32 / GROUPS][gate][row][threadIdx.x / 32 % GROUPS * 16 + is_lower * 8 + threadIdx.x % 32 / 4];
}

// A warp's sums for the gates from FIRST up to LAST, on tensor cores.
template <int FIRST, int LAST> struct MmaSums {
  float sums[GATES][COLUMN_TILES][4] = {};

  DEVICE void add(const Element (*vectors)[VECTOR_PITCH], int slice, const Fragment* fragments) {
#pragma unroll
    for (int tile = 0; tile < COLUMN_TILES; ++tile) {
      const int row = 8 * tile + threadIdx.x % 32 / 4;
      const auto b = words_of(vectors[8 * tile + 8 <= ROWS ? row : op_min(row, ROWS - 1)], slice);
#pragma unroll
      for (int gate = FIRST; gate < LAST; ++gate) Instructions::mma<Element, Element>(sums[gate][tile], fragments[gate].items, b[0], b[1]);
    }
  }

  DEVICE void write(SharedMemory& memory) const {
#pragma unroll
    for (int gate = FIRST; gate < LAST; ++gate)
#pragma unroll
      for (int i = 0; i < 4 * COLUMN_TILES; ++i)
        if (const int row = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; row < ROWS) partial_of(memory, gate, row, i / 2 % 2) = sums[gate][i / 4][i % 4];
  }
};

// The same in exact float32. Four adjacent threads each have a quarter of K, for the same upper and lower unit.
template <int FIRST, int LAST> struct ExactSums {
  float sums[GATES][ROWS][2] = {};

  DEVICE void add(const Element (*vectors)[VECTOR_PITCH], int slice, const Fragment* fragments) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const auto b = words_of(vectors[row], slice);
#pragma unroll
      for (int gate = FIRST; gate < LAST; ++gate)
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[gate][row][i % 2] += bit_cast<float>(fragments[gate][i]) * bit_cast<float>(b[i / 2]);
    }
  }

  DEVICE void write(SharedMemory& memory) const {
    auto swapped = [](float x, int distance) { return bit_cast<float>(__shfl_xor_sync(~0u, bit_cast<uint32>(x), distance)); };
    const bool is_lower = threadIdx.x % 2;
#pragma unroll
    for (int gate = FIRST; gate < LAST; ++gate)
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const float upper = sums[gate][row][0], lower = sums[gate][row][1];
        const float half = (is_lower ? lower : upper) + swapped(is_lower ? upper : lower, 1), total = half + swapped(half, 2);
        if (threadIdx.x % 4 < 2) partial_of(memory, gate, row, is_lower) = total;
      }
  }
};

// A warp's part of the weights.
struct WarpWeights {
  const Fragment* in_global;
  Fragment *in_shared, in_registers[SLICES_IN_REGISTERS ? SLICES_IN_REGISTERS : 1][GATES];

  DEVICE void fetch() {
#pragma unroll 8
    for (int i = 0; i < SLICES_IN_SHARED * GATES; ++i) in_shared[32 * i] = fetch_fragment(in_global + 32 * (SLICES_IN_REGISTERS * GATES + i));
#pragma unroll
    for (int i = 0; i < SLICES_IN_REGISTERS * GATES; ++i) in_registers[i / GATES][i % GATES] = fetch_fragment(in_global + 32 * i);
  }

  // Leaves in `partials` the product of a vector with the gates from FIRST up to LAST.
  template <int FIRST, int LAST> DEVICE void multiply(SharedMemory& memory, int buffer) const {
    typename Either<IS_EXACT, ExactSums<FIRST, LAST>, MmaSums<FIRST, LAST>>::type sums;
    auto add = [&](int slice, const Fragment* fragments) { sums.add(memory.vectors[buffer], slice, fragments); };
#pragma unroll 1
    for (int first = HELD_SLICES; STREAMS && first < SLICES; first += SLICES_IN_FLIGHT) {
      Fragment fragments[SLICES_IN_FLIGHT][GATES];
#pragma unroll
      for (int i = 0; i < SLICES_IN_FLIGHT; ++i)
#pragma unroll
        for (int gate = FIRST; gate < LAST; ++gate) fragments[i][gate] = fetch_fragment(in_global + 32 * ((first + i) * GATES + gate));
#pragma unroll
      for (int i = 0; i < SLICES_IN_FLIGHT; ++i) add(first + i, fragments[i]);
    }
    // The two kinds take turns, so that those in registers hide the loads of the others.
#pragma unroll
    for (int i = 0; i < SLICES_IN_REGISTERS || i < SLICES_IN_SHARED; ++i) {
      Fragment fragments[GATES];
#pragma unroll
      for (int gate = FIRST; gate < LAST && i < SLICES_IN_SHARED; ++gate) fragments[gate] = in_shared[32 * (i * GATES + gate)];
      if (i < SLICES_IN_REGISTERS) add(i, in_registers[i]);
      if (i < SLICES_IN_SHARED) add(SLICES_IN_REGISTERS + i, fragments);
    }
    sums.write(memory);
  }
};

// Passes each vector from the threads that compute it to all blocks. The vectors take the two buffers in turn.
//
// No barrier says that a buffer may be overwritten. A vector is complete only when every block has sent its share, and a
// block does that only after it has read the vector before.
struct Exchange {
  SharedMemory& memory;
  const int rank, rows;
  uint32 received = 0;

  DEVICE int buffer() const { return received & 1; }
  DEVICE void expect(int which) const { arrive_expecting(shared_address(memory.filled + which), rows * CLUSTER * UNITS * sizeof(Element)); }

  DEVICE void start() const {
    constexpr int PADDING = DEPTH - CLUSTER * UNITS;
    if constexpr (PADDING > 0 && !STEPWISE)
      for (int i = threadIdx.x; i < 2 * ROWS * PADDING; i += THREADS) memory.vectors[i % 2][i / 2 % ROWS][CLUSTER * UNITS + i / 2 / ROWS] = {};
    if constexpr (HAS_PEERS) {
      if (threadIdx.x < 32 && is_elected()) barrier_init(shared_address(memory.filled), 1), barrier_init(shared_address(memory.filled + 1), 1), publish_barriers();
      __syncthreads();
      if (threadIdx.x == 0) expect(0), expect(1);
      cluster_sync();
    }
  }

  DEVICE void fetch(const Value* hidden) const {
    constexpr int LANES = WIDTH % 4 ? 1 : 4;
#pragma unroll 8
    for (int i = threadIdx.x * LANES; i < rows * DEPTH; i += THREADS * LANES) {
      const int row = i / DEPTH, unit = i % DEPTH;
      const auto values = load<LANES>(hidden + row * WIDTH + op_min(unit, WIDTH - LANES));
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) memory.vectors[0][row][unit + lane] = as_operand(unit < WIDTH ? values[lane] : 0);
    }
  }

  // The threads that hold one chunk's units share out the blocks that it goes to.
  DEVICE void send(const Value (&values)[CELLS]) const {
#pragma unroll
    for (int i = 0; i < CELLS; ++i) {
      const uint32 cell = i * THREADS + threadIdx.x;
      if constexpr (HAS_PEERS) memory.outgoing[cell] = as_operand(values[i]);
      else if (cell / UNITS < rows) memory.vectors[buffer()][cell / UNITS][cell % UNITS] = as_operand(values[i]);
    }
    if constexpr (HAS_PEERS) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < CELLS; ++i) {
        const uint32 first = i * THREADS + threadIdx.x % (32 / PER_CHUNK) * PER_CHUNK + threadIdx.x / 32 * 32;
        if (first / UNITS >= rows) continue;
        const auto chunk = load<4>(reinterpret_cast<const float*>(memory.outgoing + first));
        const uint32 to = shared_address(&memory.vectors[buffer()][first / UNITS][rank * UNITS + first % UNITS]);
#pragma unroll
        for (int turn = 0; turn < CLUSTER; turn += PER_CHUNK)
          if (const uint32 peer = turn + threadIdx.x % 32 / (32 / PER_CHUNK); peer < CLUSTER)
            send_to_peer(in_peer(to, peer), in_peer(shared_address(memory.filled + buffer()), peer), chunk.items);
      }
    }
  }

  template <int FIRST, int LAST> DEVICE void receive_and_multiply(const WarpWeights& own) {
    __syncthreads();  // all have read `partials`
    if constexpr (HAS_PEERS) wait_phase(shared_address(memory.filled + buffer()), received >> 1 & 1);
    own.multiply<FIRST, LAST>(memory, buffer());
    __syncthreads();
    if constexpr (HAS_PEERS)
      if (threadIdx.x == THREADS - 1) expect(buffer());
    ++received;
  }
};

// One unit of one sequence. A cell of padding has no steps, and stays zero.
struct Cell {
  UnitValues values;
  Index row, length;
  int own_row, own_unit, unit;

  DEVICE void fetch_projected(const Arguments& p, const Sizes& s, Index direction, Index step) {
    if (step >= length) return;
#pragma unroll
    for (int gate = 0; gate < GATES; ++gate)
      values.projected[gate] = projected_at(p, s, direction, row, time_of(direction, step, length))[gate * WIDTH + unit];
  }

  template <int FIRST, int LAST> DEVICE void add_up(const SharedMemory& memory) {
#pragma unroll
    for (int gate = FIRST; gate < LAST; ++gate) {
      values.recalled[gate] = memory.partials[0][gate][own_row][own_unit];
#pragma unroll
      for (int part = 1; part < PARTS; ++part) values.recalled[gate] += memory.partials[part][gate][own_row][own_unit];
    }
  }
};

KERNEL(THREADS, 1) {
  const Sizes s(p);
  let_successor_start();
  const Index cluster = Index(blockIdx.x / CLUSTER), direction = cluster % DIRECTIONS, first_row = cluster / DIRECTIONS * s.rows();
  if (first_row >= s.batch()) return wait_for_inputs();
  SharedMemory& memory = dynamic_shared_as<SharedMemory>();
  const int rank = blockIdx.x % CLUSTER, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Exchange exchange = {memory, rank, int(op_min<Index>(s.rows(), s.batch() - first_row))};
  exchange.start();

  WarpWeights own;
  own.in_global = reinterpret_cast<const Fragment*>(weights(p)) + ((direction * CLUSTER + rank) * WARPS + warp) * (SLICES * GATES * 32) + lane;
  own.in_shared = memory.weights + warp * (SLICES_IN_SHARED * GATES * 32) + (SLICES_IN_SHARED ? lane : 0);
  if (!WEIGHTS_ARE_CONSTANT) wait_for_inputs();
  const Index first_step = first_step_of(p);
  if (!STEPWISE || first_step < s.steps()) own.fetch();
  if (WEIGHTS_ARE_CONSTANT) wait_for_inputs();

  Index longest = 0;
  for (int row = 0; row < exchange.rows; ++row) longest = op_max(longest, length_of(p, s, first_row + row));
  Cell cells[CELLS];
  Value vector[CELLS];
  auto is_real = [&](const Cell& cell) { return cell.own_row < exchange.rows && cell.unit < WIDTH; };
#pragma unroll
  for (int i = 0; i < CELLS; ++i) {
    Cell& cell = cells[i];
    cell.own_row = (i * THREADS + threadIdx.x) / UNITS, cell.own_unit = (i * THREADS + threadIdx.x) % UNITS;
    cell.row = first_row + cell.own_row, cell.unit = rank * UNITS + cell.own_unit;
    cell.length = is_real(cell) ? length_of(p, s, cell.row) : 0, cell.values = {};
#pragma unroll
    for (int k = 0; k < STATES; ++k)
      if (cell.length) cell.values.states[k] = initial(p)[state_offset(s, k, direction, cell.row) + cell.unit];
    cell.fetch_projected(p, s, direction, first_step), vector[i] = cell.values.states[0];
  }
  if constexpr (STEPWISE) exchange.fetch(initial(p) + state_offset(s, 0, direction, first_row)), longest = op_min<Index>(longest, first_step + 1);
  else if (longest) exchange.send(vector);

#pragma unroll 1
  for (Index step = first_step; step < longest; ++step) {
    constexpr int LATE = EARLY_GATES % GATES;
    if constexpr (LATE > 0) {
      exchange.receive_and_multiply<0, LATE>(own);
#pragma unroll
      for (int i = 0; i < CELLS; ++i)
        if (Cell& cell = cells[i]; step < cell.length) cell.add_up<0, LATE>(memory), vector[i] = CellFunctions::relay(p, s, direction, cell.unit, cell.values);
      exchange.send(vector);
    }
    exchange.receive_and_multiply<LATE, GATES>(own);
#pragma unroll
    for (int i = 0; i < CELLS; ++i)
      if (Cell& cell = cells[i]; step < cell.length) {
        Value next[STATES];
        cell.add_up<LATE, GATES>(memory), CellFunctions::advance(p, s, direction, cell.unit, cell.values, next);
#pragma unroll
        for (int k = 0; k < STATES; ++k) cell.values.states[k] = next[k];
        vector[i] = next[0];
      }
    if (!STEPWISE && step + 1 < longest) exchange.send(vector);  // nothing may be on its way to a block that exits
#pragma unroll
    for (int i = 0; i < CELLS; ++i) {
      Cell& cell = cells[i];
      if (!STEPWISE) cell.fetch_projected(p, s, direction, step + 1);
      if (WRITES_SEQUENCE && step < cell.length)
        store<1>(sequence(p) + state_offset(s, time_of(direction, step, cell.length), direction, cell.row) + cell.unit, cell.values.states);
    }
  }

#pragma unroll
  for (int i = 0; i < CELLS; ++i)
    if (const Cell& cell = cells[i]; is_real(cell)) {
#pragma unroll
      for (int k = 0; k < STATES; ++k) states(p)[state_offset(s, k, direction, cell.row) + cell.unit] = cell.values.states[k];
      if (first_step == 0) clear_after(p, s, direction, cell.row, cell.length, cell.unit);
    }
}

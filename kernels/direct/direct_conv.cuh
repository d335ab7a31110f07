// A direct convolution. A block copies its tile of the input to shared memory once, with its halo, and each tap reads
// it there at a shift. Steps along K take some of the channels, for all taps.
//
// A stage has the weights and the pixels as swizzled rows, in panels of up to 128 bytes of channels. A pixel's chunks stay
// together, since cp.async makes a request for each 128 bytes of shared memory that it touches. With a stride, the pixels
// of an image's row are sorted by their phase, so that those of one ldmatrix are adjacent. Where pixels are overlapping
// runs of one row, as in a stem, the tile's "pixels" are that row's chunks.
//
// With TEAMS, a block is persistent and keeps all its weights. Each team of THREADS has tiles and a ring of pixels of its
// own, so that one's epilogue overlaps the others' products.
//
// Tile has the constants. Operands has the types A and B, the number of tiles(), a tile's origin(), the result's height()
// and width(), chunk_of_b(), and chunk_of_a() or else fetch_channels() and compute_a(). onnxgpu/codegen/epilogue.py describes Epilogue. Window and
// Totals may be Absent.
#pragma once
#include "direct_tile.cuh"
#include "direct_totals.cuh"
#include "direct_window.cuh"

template <template <class...> class Multiplying, class Tile, class Operands, class Epilogue, class Window, class Totals> struct DirectConv {
  Operands operands;
  Epilogue epilogue;
  Window window;
  Totals totals;

  using A = typename Operands::A;
  using Accumulator = typename Epilogue::Accumulator;
  using Multiplier = Multiplying<Tile, A, typename Operands::B, Accumulator>;
  using Sums = typename Multiplier::Sums;
  static constexpr int THREADS = Tile::THREADS, SLABS = Tile::SLABS, WARP_N = Tile::WARP_N, WARPS_M = Tile::WARPS_M, WARPS_K = Tile::WARPS_K;
  static constexpr int CHUNKS = Tile::CHUNKS, STEPS = Tile::STEPS, STAGES = Tile::STAGES, LANES = Epilogue::LANES, BANDS = WARP_N / (4 * LANES);
  static constexpr int ROW_CHUNKS = Tile::ROW_CHUNKS, ROW_BYTES = 16 * ROW_CHUNKS, PIXEL_ROW_BYTES = Tile::RUN_BYTES ? 16 : ROW_BYTES;
  static constexpr int WEIGHT_ROWS = Tile::KERNEL_Y * Tile::KERNEL_X * Tile::N;
  static constexpr int PIXELS = Tile::HEIGHT * Tile::WIDTH, PIXEL_CHUNKS = Tile::RUN_BYTES ? 1 : CHUNKS;
  static constexpr int OWN_ROWS = (2 * SLABS + WARPS_K - 1) / WARPS_K;  // that a thread finishes
  static constexpr bool HAS_SPARE_ROWS = PIXELS + 16 <= 16 * SLABS * WARPS_M * Tile::PASSES;
  static constexpr bool KEEPS = Window::IS_THERE || Totals::IS_THERE, HAS_OWN_TOTALS = Totals::IS_THERE && !Window::IS_THERE;
  static_assert(Tile::PASSES == 1 || (STEPS == 1 && WARPS_K == 1), "each pass reads the same stage");
  static constexpr int TEAMS = Tile::TEAMS;
  static constexpr bool PERSISTS = TEAMS > 1;
  static_assert(!PERSISTS || (!KEEPS && STAGES > 1 && WARPS_K == 1 && Tile::PASSES == 1));

  static DEVICE uint32 thread() { return PERSISTS ? threadIdx.x % THREADS : threadIdx.x; }

  // A pixel's row in each panel.
  static DEVICE constexpr uint32 place(uint32 y, uint32 x) { return y * Tile::PITCH + x % Tile::PHASES * Tile::PHASE_PITCH + x / Tile::PHASES; }
  static DEVICE uint32 panel_of(uint32 chunk, int rows) { return chunk / ROW_CHUNKS * rows * ROW_BYTES; }

  // The swizzle repeats after eight rows, so whole eights of a constant `rows_on` only add a constant to the address.
  template <int BYTES> static DEVICE SharedAddress chunk_at(SharedAddress panel, uint32 row, uint32 rows_on, uint32 chunk) {
    return SwizzledRows<BYTES>{panel}(row + rows_on % 8, chunk) + rows_on / 8 * 8 * BYTES;
  }

  // A chunk that a thread moves. Its row is the thread's own first one plus a constant, so addresses differ by constants.
  struct Item {
    uint32 first_row, rows_on, chunk;
    DEVICE uint32 row() const { return first_row + rows_on; }
  };

  // A thread's share of ROWS rows of WIDTH chunks, in batches whose loads are under way together. With KEEPS_CHUNK it
  // takes the same chunk of each row, even if that leaves threads idle. If it `waits` for the inputs, it works out the
  // first addresses before that.
  template <int ROWS, int WIDTH, class Pending, bool KEEPS_CHUNK = THREADS % WIDTH == 0, class Locate, class Start, class Finish>
  static DEVICE void in_batches(bool waits, Locate locate, Start start, Finish finish) {
    constexpr int BUSY = KEEPS_CHUNK ? THREADS / WIDTH * WIDTH : THREADS, OWN = (ROWS * WIDTH + BUSY - 1) / BUSY;
    constexpr int MOST = is_same<Pending, Instructions::Copy> && Instructions::COPIES_BY_ITSELF ? 12 : Tile::BATCH;
    constexpr int BATCHES = (OWN + MOST - 1) / MOST, EACH = (OWN + BATCHES - 1) / BATCHES, UNROLLED = BATCHES <= 2 ? BATCHES : 1;
    const bool is_busy = BUSY == THREADS || thread() < BUSY;
#pragma unroll UNROLLED
    for (uint32 first = 0; first < BATCHES * EACH; first += EACH) {
      auto item = [&](int i) -> Item {
        if (KEEPS_CHUNK) return {thread() / WIDTH, (first + i) * (THREADS / WIDTH), thread() % WIDTH};
        const uint32 number = (first + i) * THREADS + thread();
        return {number / WIDTH, 0, number % WIDTH};
      };
      auto has = [&](int i) { return is_busy && ((first + i + 1) * BUSY <= ROWS * WIDTH || (first + i) * BUSY + thread() < ROWS * WIDTH); };
      Pending pending[EACH];
      decltype(locate(Item())) sources[EACH];
#pragma unroll
      for (int i = 0; i < EACH; ++i) sources[i] = locate(item(i));
      if (waits) wait_for_inputs();
#pragma unroll
      for (int i = 0; i < EACH; ++i)
        if (has(i) || !is_same<Pending, Instructions::Copy>) start(pending[i], item(i), sources[i]);  // a branch would hold up the next loads
#pragma unroll
      for (int i = 0; i < EACH; ++i)
        if (has(i)) finish(pending[i], item(i));
    }
  }

  DEVICE void fill_weights(const TileOrigin& at, int step, SharedAddress stage) {
    using Copy = Instructions::Copy;
    auto to = [&](Item item) { return chunk_at<ROW_BYTES>(stage + panel_of(item.chunk, WEIGHT_ROWS), item.first_row, item.rows_on, item.chunk % ROW_CHUNKS); };
    auto from = [&](Item item) {  // rows go on by a power of two, so the two parts never carry
      return operands.chunk_of_b(at, step, item.first_row / Tile::N + item.rows_on / Tile::N, item.first_row % Tile::N + item.rows_on % Tile::N, item.chunk);
    };
    auto start = [&](Copy& copy, Item item, Chunk source) { copy.start(to(item), source); };
    in_batches<WEIGHT_ROWS, CHUNKS, Copy>(false, from, start, [&](Copy& copy, Item item) { copy.finish(to(item)); });
  }

  DEVICE void fill_pixels(const TileOrigin& at, int step, SharedAddress stage, bool waits) {
    constexpr int WIDTH = Tile::INPUT_WIDTH, ROWS = Tile::INPUT_HEIGHT * WIDTH;
    auto y = [](Item item) { return Tile::INPUT_HEIGHT > 1 ? item.row() / WIDTH : 0; };
    auto x = [&](Item item) { return item.row() - y(item) * WIDTH; };
    auto to = [&](Item item) {
      const SharedAddress panel = stage + panel_of(item.chunk, Tile::PANEL_ROWS);
      if (Tile::PHASES == 1 && Tile::PITCH == WIDTH) return chunk_at<PIXEL_ROW_BYTES>(panel, item.first_row, item.rows_on, item.chunk % ROW_CHUNKS);
      return chunk_at<PIXEL_ROW_BYTES>(panel, place(y(item), x(item)), 0, item.chunk % ROW_CHUNKS);
    };
    if constexpr (Operands::COMPUTES_A) {
      constexpr int UNIT = 16 / sizeof(A);
      using Vector = Packed<A, UNIT>;
      // Adjacent threads take adjacent pixels if those are what is adjacent in memory. Otherwise each keeps to its channels.
      constexpr bool BY_PIXELS = !Tile::KEEPS_CHANNELS;
      constexpr int ALL_ROWS = BY_PIXELS ? ROWS * PIXEL_CHUNKS : ROWS;
      const auto channels = operands.fetch_channels(at, step, thread() % PIXEL_CHUNKS);
      auto placed = [](Item item) { return BY_PIXELS && PIXEL_CHUNKS > 1 ? Item{item.row() % ROWS, 0, item.row() / ROWS} : item; };
      auto locate = [&](Item item) { return placed({op_min<uint32>(item.row(), ALL_ROWS - 1), 0, item.chunk}); };
      auto compute = [&](Vector& vector, Item, Item own) {
        decltype(decode(A())) values[UNIT];
        operands.compute_a(at, step, y(own), x(own), own.chunk, channels, values), vector.fill(values);
      };
      auto put = [&](Vector& vector, Item item) { in_shared<UNIT, A>(to(placed(item))) = vector; };
      in_batches<ALL_ROWS, BY_PIXELS ? 1 : PIXEL_CHUNKS, Vector, true>(waits, locate, compute, put);
    } else {
      using Copy = Instructions::Copy;
      auto from = [&](Item item) { return operands.chunk_of_a(at, step, y(item), x(item), item.chunk); };
      auto start = [&](Copy& copy, Item item, Chunk source) { copy.start(to(item), source); };
      in_batches<ROWS, PIXEL_CHUNKS, Copy>(waits, from, start, [&](Copy& copy, Item item) { copy.finish(to(item)); });
    }
  }

  // The last tap reads past the end of a run. Its weights are zero there, but the next pixels may be NaN or infinite.
  static DEVICE void end_run(uint32 (&a)[4]) {
    constexpr int LEFT = is_same<Accumulator, float> ? Tile::RUN_BYTES % 32 : 0;
#pragma unroll
    for (int i = 0; i < 4 && LEFT > 0; ++i) {
      const int first = i / 2 * 16, left = LEFT - first - int(threadIdx.x % 4) * 4;
      if (first + 16 > LEFT) a[i] &= left >= 4 ? ~0u : left > 0 ? (1u << 8 * left) - 1 : 0;
    }
  }

  // With rows of 16 pixels, a slab is a row, and the taps above and below it read the same fragments as its neighbours.
  template <class Refill>
  static DEVICE void multiply(Sums& sums, SharedAddress pixels, SharedAddress all_weights, int first_slab, int warp_n, int warp_k, Refill refill) {
    constexpr int JOINT_TAPS = Tile::SHARES_ROWS ? Tile::KERNEL_Y : 1, APART = Tile::SHARES_ROWS ? Tile::STRIDE_Y : 1;
    constexpr int FRAGMENTS = (SLABS - 1) * APART + (JOINT_TAPS - 1) * Tile::DILATION_Y + 1, TURNS = CHUNKS / 2 / WARPS_K;
    constexpr int UNROLLED = Tile::UNROLLED_TURNS;
    constexpr bool IS_EVEN = Tile::SLAB_ROWS > 0;  // slabs are then a constant apart, and the last ones may read past the tile
    uint32 rows[SLABS];
#pragma unroll
    for (int i = 0; i < SLABS; ++i) {
      const uint32 pixel = IS_EVEN ? row_of_a() : op_min<int>(16 * (first_slab + i) + row_of_a(), PIXELS - 1);
      rows[i] = IS_EVEN ? first_slab * Tile::SLAB_ROWS + pixel * (Tile::STRIDE_X / Tile::PHASES)
                        : pixel / Tile::WIDTH * Tile::STRIDE_Y * Tile::PITCH + pixel % Tile::WIDTH * (Tile::STRIDE_X / Tile::PHASES);
      if (Tile::RUN_BYTES) rows[i] += chunk_in_a() * place(0, 1);
    }
    Multiplier::start(sums);
#pragma unroll UNROLLED
    for (int turn = 0; turn < TURNS; ++turn) {
      const uint32 chunk = 2 * (turn * WARPS_K + warp_k);
#pragma unroll
      for (int tap_x = 0; tap_x < Tile::KERNEL_X; ++tap_x)
#pragma unroll
        for (int first_y = 0; first_y < Tile::KERNEL_Y; first_y += JOINT_TAPS) {
          uint32 a[FRAGMENTS][4];
#pragma unroll
          for (int i = 0; i < FRAGMENTS; ++i) {
            const uint32 shift = Tile::SHARES_ROWS ? place(i, tap_x * Tile::DILATION_X) : i * Tile::SLAB_ROWS + place(first_y * Tile::DILATION_Y, tap_x * Tile::DILATION_X);
            const SharedAddress first = chunk_at<PIXEL_ROW_BYTES>(pixels, rows[IS_EVEN ? 0 : i], shift % 8, Tile::RUN_BYTES ? 0 : chunk_in_a());
            load_operand<A>(a[i], (first ^ chunk % ROW_CHUNKS * 16) + shift / 8 * 8 * PIXEL_ROW_BYTES + panel_of(chunk, Tile::PANEL_ROWS));
            if (tap_x + 1 == Tile::KERNEL_X) end_run(a[i]);
          }
          Multiplier::begin();
#pragma unroll
          for (int t = 0; t < JOINT_TAPS; ++t) {
            const SharedAddress weights = all_weights + panel_of(chunk, WEIGHT_ROWS) + (((first_y + t) * Tile::KERNEL_X + tap_x) * Tile::N + warp_n) * ROW_BYTES;
            Multiplier::template multiply<APART, ROW_BYTES>(sums, a + t * Tile::DILATION_Y, weights, chunk % ROW_CHUNKS);
          }
          Multiplier::end();
          if (turn == 0 && tap_x == 0 && first_y == 0) refill();
        }
    }
    Multiplier::finish(sums);
  }

  // One of the pixels that a thread finishes. One that is not inside the result stands for the first when it loads.
  struct Pixel {
    int y, x;
    bool is_in_tile, is_inside;
    Index m;
  };

  DEVICE Pixel pixel_of(const TileOrigin& at, int first_slab, int own_row) {
    const uint32 number = 16 * first_slab + 8 * own_row + threadIdx.x % 32 / 4;
    const int y = number / Tile::WIDTH, x = number % Tile::WIDTH;
    const bool is_in_tile = (16 * SLABS * WARPS_M * Tile::PASSES == PIXELS || number < PIXELS) && (WARPS_K == 1 || own_row < 2 * SLABS);
    const bool is_inside = is_in_tile && Unsigned<Index>(at.top + y) < Unsigned<Index>(operands.height()) && Unsigned<Index>(at.left + x) < Unsigned<Index>(operands.width());
    return {y, x, is_in_tile, is_inside, is_inside ? (at.image * operands.height() + at.top + y) * operands.width() + at.left + x : 0};
  }

  // Where warps along K leave their sums, in the memory that held the ring.
  static DEVICE SharedAddress partial_sums(SharedAddress ring, int from, int own_row, int band) {
    constexpr int OWNERS = THREADS / WARPS_K;
    return ring + (((from * 2 * SLABS + own_row) * BANDS + band) * OWNERS + threadIdx.x % OWNERS) * LANES * 4;
  }

  static DEVICE void share_sums(Sums& sums, SharedAddress ring, int warp_k) {
#pragma unroll
    for (int own_row = 0; own_row < 2 * SLABS; ++own_row)
#pragma unroll
      for (int band = 0; band < BANDS; ++band) {
        Accumulator values[LANES];
        take_vector<true>(values, sums[own_row / 2], own_row % 2, band);
        store_shared<LANES>(partial_sums(ring, warp_k, own_row, band), values);
      }
    __syncthreads();
  }

  static DEVICE void add_up_warps(Accumulator (&values)[LANES], SharedAddress ring, int own_row, int band) {
#pragma unroll
    for (int from = 0; from < WARPS_K; ++from) {
      const auto part = in_shared<LANES, Accumulator>(partial_sums(ring, from, own_row, band));
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) values[lane] = from ? values[lane] + part[lane] : part[lane];
    }
  }

  DEVICE void run() {
    // A persistent block's tiles all have the same weights, so they are a multiple of Tile::KINDS apart.
    const Index kind = blockIdx.x % Tile::KINDS, first_of_block = Index(blockIdx.x / Tile::KINDS) * TEAMS * Tile::KINDS + kind;
    const Index apart = Index(gridDim.x / Tile::KINDS) * TEAMS * Tile::KINDS;
    if (first_of_block >= (PERSISTS ? op_min(operands.tiles(), apart) : operands.tiles())) return wait_for_inputs();
    const uint32 warp_of_block = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so that the compiler knows it is the same in all threads
    const uint32 team = PERSISTS ? warp_of_block / (THREADS / 32) : 0, warp = warp_of_block - team * (THREADS / 32);
    const int warp_m = warp % WARPS_M, warp_n = warp / WARPS_M % (Tile::N / WARP_N) * WARP_N, warp_k = WARPS_K > 1 ? warp / (THREADS / 32 / WARPS_K) : 0;
    Index tile = PERSISTS ? first_of_block + Index(team) * Tile::KINDS : Index(blockIdx.x);
    TileOrigin at = operands.origin(tile < operands.tiles() || !PERSISTS ? tile : kind);
    const SharedAddress ring = (dynamic_shared_memory<Tile::SHARED_BYTES>() + Multiplier::ALIGNMENT - 1) & -Multiplier::ALIGNMENT;
    auto weights_in = [&](uint32 stage) { return ring + stage * Tile::WEIGHT_BYTES; };
    auto pixels_in = [&](uint32 stage) { return ring + Tile::PIXELS_START + (team * STAGES + stage) * Tile::PIXEL_BYTES; };
    WindowStage<Tile, Window> next = {window, ring + Tile::KEPT_START, ring + Tile::WINDOW_WEIGHTS_START};
    TileTotals<Tile, Totals> tile_totals = {totals, ring + Tile::TOTALS_START};

    constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1;  // steps that are filled before the first is multiplied
#pragma unroll 1
    for (int step = team; step < (PERSISTS ? STEPS : AHEAD); step += TEAMS) fill_weights(at, step, weights_in(step));
    next.load_weights(at, epilogue.columns());
    if (!Tile::HAS_CONSTANT_COLUMNS) wait_for_inputs();

    auto column = [&](int band) { return warp_n + (4 * band + int(threadIdx.x % 4)) * LANES; };
    auto has_band = [&](int band) { return Tile::DIVIDES_N || at.slice * Tile::N + column(band) < epilogue.columns(); };
    auto vector = [&](int band) { return has_band(band) ? at.slice * (Tile::N / LANES) + column(band) / LANES : 0; };
    typename Epilogue::ColumnValues columns[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) columns[band] = epilogue.fetch_columns(at.batch, vector(band));
    const auto next_columns = next.fetch_columns(at);

    Index filled_tile = tile;
    int filled_step = 0;
    auto fill_next = [&](uint32 stage, bool is_refill) {
      if constexpr (PERSISTS) {
        if (filled_tile < operands.tiles()) fill_pixels(operands.origin(filled_tile), filled_step, pixels_in(stage), !is_refill);
        if (++filled_step == STEPS) filled_step = 0, filled_tile += apart;
      } else if (!is_refill || (STEPS > AHEAD && filled_step < STEPS)) {
        if (is_refill) fill_weights(at, filled_step, weights_in(stage));
        fill_pixels(at, STEPS > 1 ? filled_step++ : 0, pixels_in(stage), !is_refill);
      }
      Instructions::commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < AHEAD; ++stage) fill_next(stage, false);
    if (PERSISTS) wait_for_inputs(), Instructions::wait_for_copies<AHEAD - 1>(), Multiplier::publish(), __syncthreads();

    float own_totals[BANDS][LANES];
    if constexpr (HAS_OWN_TOTALS) {
#pragma unroll
      for (int band = 0; band < BANDS; ++band) tile_totals.clear(own_totals[band]);
    }

    uint32 stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
    for (int pass = 0; PERSISTS ? tile < operands.tiles() : pass < Tile::PASSES; pass += !PERSISTS, tile += PERSISTS * apart) {
      if (PERSISTS) at = operands.origin(tile);
      const int first_slab = (pass * WARPS_M + warp_m) * SLABS;
      auto own_row = [&](int i) { return i * WARPS_K + warp_k; };
      constexpr int EARLY = Tile::EARLY_ROWS;  // whose reads start so many rows before their use, the first before the main loop
      typename Epilogue::ElementValues elements[EARLY][BANDS];
      auto fetch = [&](int i) {
#pragma unroll
        for (int band = 0; band < BANDS; ++band) elements[i % EARLY][band] = epilogue.fetch_elements(at.batch, pixel_of(at, first_slab, own_row(i)).m, vector(band));
      };
#pragma unroll
      for (int i = 0; i < EARLY; ++i) fetch(i);

      Sums sums = {};
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step) {
        if (pass == 0) Instructions::wait_for_copies<AHEAD - 1>();
        if constexpr (PERSISTS) Multiplier::meet(team, THREADS);
        else if (pass == 0) Multiplier::publish(), __syncthreads();
        auto refill = [&]() {
          if (STAGES > 1) fill_next(free_stage, true);
        };
        multiply(sums, pixels_in(stage), weights_in(PERSISTS ? step : stage), first_slab, warp_n, warp_k, refill);
        if (STAGES == 1 && STEPS > 1) __syncthreads(), fill_next(0, true);
        free_stage = stage, stage = stage + 1 == STAGES ? 0 : stage + 1;
      }
      if (Tile::REUSES_RING) __syncthreads();
      if constexpr (WARPS_K > 1) share_sums(sums, ring, warp_k);

#pragma unroll
      for (int i = 0; i < OWN_ROWS; ++i) {
        if (HAS_SPARE_ROWS && 16 * first_slab + 8 * own_row(i) >= PIXELS) break;
        const Pixel pixel = pixel_of(at, first_slab, own_row(i));
#pragma unroll
        for (int band = 0; band < BANDS; ++band) {
          Accumulator values[LANES];
          float kept[LANES] = {};
          // With nothing to store it needs no branch, and then the rows share what depends on their columns alone.
          if ((Window::IS_THERE && !Tile::STORES && WARPS_K == 1) || (pixel.is_inside && has_band(band))) {
            if constexpr (WARPS_K > 1) add_up_warps(values, ring, own_row(i), band);
            else take_vector<true>(values, sums[i / 2], i % 2, band);
            if constexpr (KEEPS) epilogue.finish(at.batch, pixel.m, vector(band), values, columns[band], elements[i % EARLY][band], kept);
            else epilogue.finish(at.batch, pixel.m, vector(band), values, columns[band], elements[i % EARLY][band]);
            if constexpr (HAS_OWN_TOTALS) tile_totals.add(own_totals[band], kept);
          }
          if constexpr (Window::IS_THERE) next.keep(pixel.y, pixel.x, column(band), kept, pixel.is_in_tile, pixel.is_inside);
        }
        if (i + EARLY < OWN_ROWS) fetch(i + EARLY);
      }
    }

    if constexpr (Window::IS_THERE) next.pad_frame(), __syncthreads(), next.run(at, next_columns, tile_totals);
    if constexpr (HAS_OWN_TOTALS) {
#pragma unroll
      for (int band = 0; band < BANDS; ++band) tile_totals.template share<4>(own_totals[band], warp_k * WARPS_M + warp_m, column(band));
      tile_totals.template finish<WARPS_K * WARPS_M>(at, epilogue.columns());
    }
  }
};

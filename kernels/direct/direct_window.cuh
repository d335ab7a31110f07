// A pool or a depthwise convolution of a direct convolution's result, which stays in shared memory for it. A thread
// takes a vector of channels at a strip of outputs along the last axis, which share their loads and weights.
//
// Window has the constants, the result's height() and width(), the padding(), identity(), add() for one tap, each tap's
// weight(), and the Epilogue that follows.
#pragma once

// The greater of each of two pairs of 16-bit floats, or NaN if either is.
template <class T> DEVICE uint32 pair_max(uint32 a, uint32 b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, float16>) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  const Packed<T, 2> left = {{a}}, right = {{b}};
  return encode_pair<T>(op_max(left[0], right[0]), op_max(left[1], right[1]));
#endif
}

template <class Tile, class Window> struct WindowStage {
  Window window;
  SharedAddress pixels, weights;

  using Kept = typename Window::Kept;
  using Epilogue = typename Window::Epilogue;
  static constexpr int LANES = Epilogue::LANES, VECTORS = Tile::N / LANES, STRIP = Window::STRIP, WEIGHTS = Window::WEIGHTS;
  static constexpr int TAPS = Window::KERNEL_Y * Window::KERNEL_X, ITEMS = Window::HEIGHT * ((Window::WIDTH + STRIP - 1) / STRIP);
  static constexpr int SPAN = (STRIP - 1) * Window::STRIDE_X + (Window::KERNEL_X - 1) * Window::DILATION_X + 1;

  // The frame is the tile, and any padding that it leaves out. Channels lie in planes of at most 64 bytes a pixel.
  // The skew puts adjacent rows of outputs in different banks.
  DEVICE SharedAddress place(int pixel, uint32 column) const {
    constexpr uint32 COLUMNS = Window::PLANE_COLUMNS;
    return pixels + ((column / COLUMNS * Window::PLANE + pixel) * COLUMNS + column % COLUMNS) * int(sizeof(Kept));
  }

  static DEVICE int pixel_at(uint32 y, uint32 x) { return y * Window::FRAME_WIDTH + y / Window::STRIDE_Y * Window::SKEW + x; }

  template <int COUNT> DEVICE Packed<Kept, COUNT> padding() {
    float values[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = window.padding();
    Packed<Kept, COUNT> packed;
    packed.fill(values);
    return packed;
  }

  template <int COUNT> DEVICE void keep(int y, int x, int column, const float (&values)[COUNT], bool is_in_tile, bool is_inside) {
    constexpr int WIDTH = COUNT * sizeof(Kept) > 16 ? 16 / sizeof(Kept) : COUNT;
#pragma unroll
    for (int i = 0; i < COUNT; i += WIDTH) {
      Packed<Kept, WIDTH> own;
      own.fill(values + i);
      if (!is_inside) own = padding<WIDTH>();
      if (is_in_tile) in_shared<WIDTH, Kept>(place(pixel_at(Window::TOP + y, Window::LEFT + x), column + i)) = own;
    }
  }

  DEVICE void pad_frame() {
    constexpr uint32 WIDTH = Window::FRAME_WIDTH, PIXELS = Window::FRAME_HEIGHT * WIDTH, UNIT = 16 / sizeof(Kept);
#pragma unroll
    for (uint32 first = 0; first < PIXELS && PIXELS > Tile::HEIGHT * Tile::WIDTH; first += Tile::THREADS) {
      const uint32 y = (first + threadIdx.x) / WIDTH, x = (first + threadIdx.x) % WIDTH;
      if (y >= Window::FRAME_HEIGHT || (y - Window::TOP < Tile::HEIGHT && x - Window::LEFT < Tile::WIDTH)) continue;
#pragma unroll
      for (int column = 0; column < Tile::N; column += UNIT) in_shared<UNIT, Kept>(place(pixel_at(y, x), column)) = padding<UNIT>();
    }
  }

  // The weights are constants, so this may precede the wait for the inputs.
  DEVICE void load_weights(const TileOrigin& at, Index columns) {
    if constexpr (WEIGHTS > 0) {
      constexpr int COUNT = (TAPS * Tile::N + Tile::THREADS - 1) / Tile::THREADS;
      const Index column = op_min<Index>(at.slice * Tile::N + Index(threadIdx.x % Tile::N), columns - 1);
      float values[COUNT][WEIGHTS];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) window.weight(at.batch, column, op_min<int>((i * Tile::THREADS + threadIdx.x) / Tile::N, TAPS - 1), values[i]);
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
#pragma unroll
        for (int w = 0; w < WEIGHTS; ++w)
          if (const int item = i * Tile::THREADS + threadIdx.x; item < TAPS * Tile::N) store_shared<1, float>(weights + (w * TAPS * Tile::N + item) * 4, values[i] + w);
    }
  }

  static DEVICE int own_column() { return threadIdx.x % VECTORS * LANES; }
  DEVICE Index own_vector(const TileOrigin& at) { return at.slice * VECTORS + Index(threadIdx.x % VECTORS); }
  DEVICE bool has_vector(const TileOrigin& at) { return own_vector(at) * LANES < window.epilogue().columns(); }
  DEVICE auto fetch_columns(const TileOrigin& at) { return window.epilogue().fetch_columns(at.batch, has_vector(at) ? own_vector(at) : 0); }

  DEVICE void add_row(float (&sums)[STRIP][LANES], int first_pixel, int tap_y) {
    float values[SPAN][LANES];
#pragma unroll
    for (int x = 0; x < SPAN; ++x) {
      const auto packed = in_shared<LANES, Kept>(place(first_pixel + pixel_at(tap_y * Window::DILATION_Y, x), own_column()));
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) values[x][lane] = packed[lane];
    }
#pragma unroll
    for (int tap_x = 0; tap_x < Window::KERNEL_X; ++tap_x) {
      float own[LANES][WEIGHTS + 1];
#pragma unroll
      for (int w = 0; w < WEIGHTS; ++w) {
        const auto packed = in_shared<LANES, float>(weights + ((w * TAPS + tap_y * Window::KERNEL_X + tap_x) * Tile::N + own_column()) * 4);
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) own[lane][w] = packed[lane];
      }
#pragma unroll
      for (int i = 0; i < STRIP; ++i)
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane)
          sums[i][lane] = window.add(sums[i][lane], values[i * Window::STRIDE_X + tap_x * Window::DILATION_X][lane], own[lane]);
    }
  }

  // A maximum needs no conversions, and a strip's outputs share that of each column.
  DEVICE void take_maxima(float (&sums)[STRIP][LANES], int first_pixel) {
    using Vector = Packed<Kept, LANES>;
    auto raise = [](Vector& most, const Vector& other, bool is_first) {
#pragma unroll
      for (int i = 0; i < LANES / 2; ++i) most.words[i] = is_first ? other.words[i] : pair_max<Kept>(most.words[i], other.words[i]);
    };
    Vector columns[SPAN], most;
#pragma unroll
    for (int x = 0; x < SPAN; ++x)
#pragma unroll
      for (int tap_y = 0; tap_y < Window::KERNEL_Y; ++tap_y)
        raise(columns[x], in_shared<LANES, Kept>(place(first_pixel + pixel_at(tap_y * Window::DILATION_Y, x), own_column())), tap_y == 0);
#pragma unroll
    for (int i = 0; i < STRIP; ++i) {
#pragma unroll
      for (int tap_x = 0; tap_x < Window::KERNEL_X; ++tap_x) raise(most, columns[i * Window::STRIDE_X + tap_x * Window::DILATION_X], tap_x == 0);
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) sums[i][lane] = most[lane];
    }
  }

  template <class Totals> DEVICE void run(const TileOrigin& at, const typename Epilogue::ColumnValues& columns, TileTotals<Tile, Totals> totals) {
    Epilogue epilogue = window.epilogue();
    float own_totals[LANES];
    if constexpr (Totals::IS_THERE) totals.clear(own_totals);
#pragma unroll 1
    for (uint32 item = threadIdx.x / VECTORS; item < ITEMS; item += Tile::THREADS / VECTORS) {
      const int y = item % Window::HEIGHT, x = item / Window::HEIGHT * STRIP;
      const Index row = at.down * Window::HEIGHT + y, first = at.across * Window::WIDTH + x, n = own_vector(at);
      if (row >= window.height() || first >= window.width() || !has_vector(at)) continue;
      const Index m = (at.image * window.height() + row) * window.width() + first;
      auto has = [&](int i) { return Window::HAS_WHOLE_STRIPS || (x + i < Window::WIDTH && first + i < window.width()); };
      typename Epilogue::ElementValues elements[STRIP];
      float sums[STRIP][LANES];
#pragma unroll
      for (int i = 0; i < STRIP; ++i) {
        elements[i] = epilogue.fetch_elements(at.batch, has(i) ? m + i : m, n);
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) sums[i][lane] = window.identity();
      }
      const int first_pixel = y * (Window::STRIDE_Y * Window::FRAME_WIDTH + Window::SKEW) + x * Window::STRIDE_X;
      if constexpr (Window::TAKES_PAIRS) {
        take_maxima(sums, first_pixel);
      } else {
        constexpr int UNROLLED = TAPS <= 9 ? Window::KERNEL_Y : 1;
#pragma unroll UNROLLED
        for (int tap_y = 0; tap_y < Window::KERNEL_Y; ++tap_y) add_row(sums, first_pixel, tap_y);
      }
#pragma unroll
      for (int i = 0; i < STRIP; ++i) {
        if (!has(i)) continue;
        if constexpr (Totals::IS_THERE) {
          float kept[LANES] = {};
          epilogue.finish(at.batch, m + i, n, sums[i], columns, elements[i], kept), totals.add(own_totals, kept);
        } else {
          epilogue.finish(at.batch, m + i, n, sums[i], columns, elements[i]);
        }
      }
    }
    if constexpr (Totals::IS_THERE) {
      totals.template share<VECTORS>(own_totals, threadIdx.x / 32, own_column());
      totals.template finish<Tile::THREADS / 32>(at, epilogue.columns());
    }
  }
};

template <class Tile> struct WindowStage<Tile, Absent> {
  Absent window;
  SharedAddress pixels, weights;

  DEVICE void load_weights(const TileOrigin&, Index) {}
  DEVICE Absent fetch_columns(const TileOrigin&) { return {}; }
};

// The part of CUDA that generated kernels use, for the system's C++ compiler. It includes no header, to compile fast.
// Blocks run one after another on each calling thread. So do the threads of a block, unless the kernel defines
// SYNCHRONISES: then each is a fibre, which yields at barriers and shuffles.
#pragma once

#define DEVICE inline
#define SHARED static thread_local

struct Coordinate { unsigned x; };
static thread_local Coordinate threadIdx, blockIdx, gridDim;

extern "C" {
#define DECLARE_UNARY(name) double name(double) noexcept; float name##f(float) noexcept;
#define DECLARE_BINARY(name) double name(double, double) noexcept; float name##f(float, float) noexcept;
DECLARE_UNARY(floor) DECLARE_UNARY(ceil) DECLARE_UNARY(rint) DECLARE_UNARY(sqrt) DECLARE_UNARY(fabs)
DECLARE_UNARY(exp) DECLARE_UNARY(exp2) DECLARE_UNARY(expm1) DECLARE_UNARY(log) DECLARE_UNARY(log1p) DECLARE_UNARY(erf)
DECLARE_UNARY(sin) DECLARE_UNARY(cos) DECLARE_UNARY(tan) DECLARE_UNARY(asin) DECLARE_UNARY(acos) DECLARE_UNARY(atan)
DECLARE_UNARY(sinh) DECLARE_UNARY(cosh) DECLARE_UNARY(tanh)
DECLARE_UNARY(asinh) DECLARE_UNARY(acosh) DECLARE_UNARY(atanh)
DECLARE_BINARY(pow) DECLARE_BINARY(fmod) DECLARE_BINARY(copysign) DECLARE_BINARY(fmax)
float fmaf(float, float, float) noexcept;
}

DEVICE void let_successor_start() {}
DEVICE void wait_for_inputs() {}
DEVICE void prefetch_to_l2(const void*) {}

template <class To, class From> DEVICE To bit_cast(From from) { return __builtin_bit_cast(To, from); }

template <class T> DEVICE T atomicCAS(T* at, T expected, T desired) {
  __atomic_compare_exchange_n(at, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

template <class T> DEVICE T atomicAdd(T* at, T amount) { return __atomic_fetch_add(at, amount, __ATOMIC_RELAXED); }

template <class T> DEVICE T atomicMax(T* at, T value) {
  T seen = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(at, &seen, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  return seen;
}

template <class T> DEVICE T atomicMin(T* at, T value) {
  T seen = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (seen > value && !__atomic_compare_exchange_n(at, &seen, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  return seen;
}

DEVICE float __fmul_rn(float a, float b) { return a * b; }  // host kernels are compiled without contraction
DEVICE float __fadd_rn(float a, float b) { return a + b; }

#define RUN_IN_TURN(threads, blocks) for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(*p)
#define RUN_AS_FIBRES(threads, blocks) run_as_fibres(threads, blocks, reinterpret_cast<void (*)(const void*)>(kernel), p)

#ifdef SYNCHRONISES
#include "fibres.h"
#define RUN_BLOCK RUN_AS_FIBRES
#else
#define RUN_BLOCK RUN_IN_TURN
#endif

// A library may hold several kernels, so onnxgpu/devices/toolchain/unity_build.py names each one's ENTRY_POINT.
#define KERNEL(threads, blocks)                                                                         \
  static inline void kernel(const Arguments& p);                                                        \
  extern "C" __attribute__((visibility("default"))) void ENTRY_POINT(const Arguments* p, unsigned grid, \
                                                                     unsigned first, unsigned last) {   \
    gridDim.x = grid;                                                                                   \
    for (blockIdx.x = first; blockIdx.x < last; ++blockIdx.x) RUN_BLOCK(threads, blocks);               \
  }                                                                                                     \
  static inline void kernel(const Arguments& p)

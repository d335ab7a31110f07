// What differs between a GPU and the host device. Every kernel includes this first.
#pragma once

#ifdef __CUDACC_RTC__

#define DEVICE __device__ __forceinline__
#define SHARED __shared__

// This keeps a kernel's arguments where they are when their address is taken. Pascal may copy them instead.
#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

#ifndef PROBED
#define KERNEL(threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) kernel(const GRID_CONSTANT Arguments p)
#else
// For profiling and tuning, a kernel also notes the time at which its last block ends.
DEVICE void note_end(unsigned long long* stamps) {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  if (threadIdx.x % 128 == 0) asm volatile("red.global.max.u64 [%0], %1;" ::"l"(stamps + blockIdx.x % 32 * 4), "l"(now));
}

#define KERNEL(threads, blocks)                                                                            \
  struct Probed { unsigned long long* stamps; alignas(64) Arguments p; };                                  \
  DEVICE void run_block(const Arguments& p);                                                               \
  extern "C" __global__ void __launch_bounds__(threads, blocks) kernel(const GRID_CONSTANT Probed q) {     \
    run_block(q.p), note_end(q.stamps);                                                                    \
  }                                                                                                        \
  DEVICE void run_block(const Arguments& p)
#endif

// Dependent launch lets a kernel start while earlier ones still run. Until it has waited, it may read only constants
// and may write nothing. No pointer is __restrict__, because the compiler moves such loads above the wait.
DEVICE void let_successor_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void prefetch_to_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

template <class To, class From> DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

#else
#include "host.h"
#endif

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using uint16 = unsigned short;
using int32 = int;
using uint32 = unsigned;
using int64 = long long;
using uint64 = unsigned long long;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// The address of a buffer that moves between replays. The compiler cannot tell that a loaded address is a global one,
// and NVRTC 13.0 never ends if it is told so with __cvta_global_to_generic.
template <class T> DEVICE T* address_in(const uint64* entry) {
  char* address = *reinterpret_cast<char* const*>(entry);  // NVRTC 13.0 breaks on __isGlobal of some structs
#ifdef __CUDACC_RTC__
  __builtin_assume(__isGlobal(address));
#endif
  return reinterpret_cast<T*>(address);
}

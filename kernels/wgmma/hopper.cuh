// Hopper's barriers, clusters, tensor copies (TMA) and warpgroup products (wgmma), one function an instruction.
// Shared memory is addressed by 32-bit offsets. hopper_emulation.h has the same functions for the host device.
#pragma once
#include "warp_matrices.cuh"

// Where a copy lands, and the barrier that counts its bytes.
struct Destination { uint32 address, barrier; };

// What a later launch will read, as planner/prefetches.py fills it in.
struct NextWeights { const uint8* start; uint64 bytes; };

// Describes swizzled rows of K_BYTES to wgmma. `panel_bytes` steps to the next panel, where one instruction spans several.
template <int K_BYTES> DEVICE uint64 matrix_descriptor(uint32 address, int panel_bytes = 16) {
  constexpr uint64 SWIZZLE = K_BYTES == 128 ? 1 : K_BYTES == 64 ? 2 : 3;
  return SWIZZLE << 62 | uint64(8 * K_BYTES >> 4) << 32 | uint32(panel_bytes >> 4 << 16 | (address & 0x3FFFF) >> 4);
}

// The descriptor of what lies so many times 16 bytes further on. That never carries, so it takes one 32-bit addition.
DEVICE uint64 moved(uint64 descriptor, uint32 units) { return descriptor >> 32 << 32 | uint32(uint32(descriptor) + units); }

#ifdef __CUDACC_RTC__

struct alignas(64) TensorMap { uint64 words[16]; };

DEVICE uint32 shared_address(const void* pointer) { return uint32(__cvta_generic_to_shared(pointer)); }

DEVICE uint32 dynamic_shared_start() {
  extern __shared__ uint8 dynamic_memory[];
  return shared_address(dynamic_memory);
}

DEVICE uint32 cluster_rank() {
  uint32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE uint32 in_peer(uint32 address, uint32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// A named barrier, from 1 to 15, completes when so many threads have come to it with either of these.
DEVICE void named_sync(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
DEVICE void named_arrive(int name, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// True in one thread of the warp. The compiler then knows that what it guards is uniform.
DEVICE bool is_elected() {
  uint32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE void barrier_init(uint32 barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void arrive(uint32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

DEVICE void arrive_in_peer(uint32 barrier, uint32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_peer(barrier, rank)) : "memory");
}

DEVICE void arrive_expecting(uint32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits for a barrier's phase. A try sleeps for up to some microseconds, so after many seconds a wrong count traps.
DEVICE void wait_phase(uint32 barrier, uint32 parity) {
  asm volatile(
      "{.reg .pred p; .reg .u32 tries;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni DONE; mov.u32 tries, 0;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni DONE;\n"
      "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 0x1000000; @p bra.uni AGAIN; trap;\n"
      "DONE:}" ::"r"(barrier), "r"(parity) : "memory");
}

template <class T> DEVICE void send_to_peer(uint32 to, uint32 barrier, const T* four) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(to), "r"(barrier), "r"(bit_cast<uint32>(four[0])), "r"(bit_cast<uint32>(four[1])),
               "r"(bit_cast<uint32>(four[2])), "r"(bit_cast<uint32>(four[3])) : "memory");
}

template <class T> DEVICE void add_from_shared(T* four, uint32 from) {
  uint32 a, b, c, d;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(from) : "memory");
  four[0] += bit_cast<T>(a), four[1] += bit_cast<T>(b), four[2] += bit_cast<T>(c), four[3] += bit_cast<T>(d);
}

// A map is a kernel argument, or, if it depends on sizes that change, a pointer to one that the host has rewritten.
DEVICE const TensorMap* acquire_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
  return &map;
}

DEVICE const TensorMap* acquire_map(const TensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
  return map;
}

#define TENSOR_COPY(rank, mode, coordinates, tail, ...)                                                           \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global" mode " [%0], [%1, {" coordinates "}], [%2]" \
               tail ";" ::"r"(to.address), "l"(map), "r"(to.barrier), __VA_ARGS__ : "memory")
#define COUNTED ".mbarrier::complete_tx::bytes"

DEVICE void copy_tile(Destination to, const TensorMap* map, int x, int y) {
  TENSOR_COPY("2d", COUNTED, "%3, %4", "", "r"(x), "r"(y));
}

DEVICE void copy_tile(Destination to, const TensorMap* map, int x, int y, int z) {
  TENSOR_COPY("3d", COUNTED, "%3, %4, %5", "", "r"(x), "r"(y), "r"(z));
}

DEVICE void copy_tile(Destination to, const TensorMap* map, int x, int y, int z, int u) {
  TENSOR_COPY("4d", COUNTED, "%3, %4, %5, %6", "", "r"(x), "r"(y), "r"(z), "r"(u));
}

DEVICE void copy_tile(Destination to, const TensorMap* map, int x, int y, int z, int u, int v) {
  TENSOR_COPY("5d", COUNTED, "%3, %4, %5, %6, %7", "", "r"(x), "r"(y), "r"(z), "r"(u), "r"(v));
}

DEVICE void multicast_tile(Destination to, const TensorMap* map, int x, int y, int z) {
  TENSOR_COPY("3d", COUNTED ".multicast::cluster", "%3, %4, %5", ", %6", "r"(x), "r"(y), "r"(z), "h"(uint16(3)));
}

DEVICE void prefetch_tile(const TensorMap* map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map), "r"(x), "r"(y), "r"(z));
}

// Both the address and the count are multiples of 16.
DEVICE void prefetch_bytes(const uint8* from, uint32 count) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(count)); }

// Copies the pixels under one tap, given the channel, the first pixel (innermost axis first), the image and the tap.
DEVICE void copy_im2col(Destination to, const TensorMap* map, int c, int w, int n, uint16 dw) {
  TENSOR_COPY("3d", ".im2col" COUNTED, "%3, %4, %5", ", {%6}", "r"(c), "r"(w), "r"(n), "h"(dw));
}

DEVICE void copy_im2col(Destination to, const TensorMap* map, int c, int w, int h, int n, uint16 dw, uint16 dh) {
  TENSOR_COPY("4d", ".im2col" COUNTED, "%3, %4, %5, %6", ", {%7, %8}", "r"(c), "r"(w), "r"(h), "r"(n), "h"(dw), "h"(dh));
}

DEVICE void copy_im2col(Destination to, const TensorMap* map, int c, int w, int h, int d, int n, uint16 dw, uint16 dh,
                        uint16 dd) {
  TENSOR_COPY("5d", ".im2col" COUNTED, "%3, %4, %5, %6, %7", ", {%8, %9, %10}", "r"(c), "r"(w), "r"(h), "r"(d), "r"(n),
              "h"(dw), "h"(dh), "h"(dd));
}

// Lets wgmma see a thread's writes to shared memory, cp.async's among them. It comes before the barrier.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
#ifdef CAUTIOUS_WGMMA  // for a kernel in which ptxas has moved a read of the accumulators above this: it moves none past a branch
  if (PENDING == 0) asm volatile("{.reg .pred p; .reg .u32 y; mov.u32 y, %nctaid.y; setp.eq.u32 p, y, 2; @p trap;}" ::: "memory");
#endif
}

// The compiler does not know that a wait is what defines the accumulators: this keeps their uses on the right side of it.
template <int COUNT> DEVICE void pin_registers(float (&accumulators)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(accumulators[i])::"memory");
}

template <class Word, int COUNT> DEVICE void pin_registers(Word (&words)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

template <int COUNT> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

#else
#include "hopper_emulation.h"
#endif

// Makes the compiler keep a shared address in a register. It would work it out anew in each step of a loop, from a
// special register that is slow to read. The whole warp must call this.
DEVICE uint32 kept(uint32 address) { return __shfl_sync(~0u, address + threadIdx.x % 32, 0); }

// The next launch is placed only when the one before this has left. Otherwise its blocks would crowd onto the few
// multiprocessors that have room while both are still there.
DEVICE void wait_then_let_successor_start() { wait_for_inputs(), let_successor_start(); }

// The start of dynamic shared memory, rounded up as a swizzle needs it. A launch allows 1,024 bytes for that.
DEVICE uint32 aligned_shared_memory() { return (dynamic_shared_start() + 1023) & ~1023u; }

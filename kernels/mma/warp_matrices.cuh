// Shared memory and ldmatrix, which every GPU from sm_75 on has. One mma always takes 32 bytes along K.
//
// What differs between generations is a struct, which templates know as Instructions: Ampere in mma.cuh, and Turing in
// turing.cuh. It has mma(), and the means to copy to shared memory: Copy, commit_copies() and wait_for_copies().
#pragma once
#include "fragments.cuh"

struct Chunk {  // up to 16 bytes of an operand; the rest reads as zero
  const void* address;
  int bytes;
  int unit;  // a constant that divides `bytes`
  bool is_in_words = false;  // if its address is a multiple of only 4

  DEVICE Chunk only_if(bool is_there) const { return {address, is_there ? bytes : 0, unit, is_in_words}; }
  DEVICE const uint8* start() const { return static_cast<const uint8*>(address); }
  DEVICE bool is_all_or_nothing() const { return !is_in_words && (unit == 16 || bytes % 16 == 0); }
  DEVICE int odd_bytes() const { return unit < 4 ? bytes & 3 : 0; }  // after its whole words

  DEVICE uint32 odd_word() const {
    uint32 word = odd_bytes() >= 2 ? *reinterpret_cast<const uint16*>(start() + (bytes & ~3)) : 0;
    if (unit == 1 && bytes % 2) word |= uint32(start()[bytes - 1]) << 8 * (odd_bytes() - 1);
    return word;
  }
};

using SharedAddress = uint32;

#ifdef __CUDACC_RTC__

template <int BYTES> DEVICE SharedAddress dynamic_shared_memory() {
  extern __shared__ __align__(128) uint8 memory[];
  return uint32(__cvta_generic_to_shared(memory));
}

template <class Layout> DEVICE Layout& dynamic_shared_as() {
  extern __shared__ __align__(128) uint8 memory[];
  return *reinterpret_cast<Layout*>(memory);
}

DEVICE uint32 load_word(SharedAddress from) {
  uint32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(from));
  return word;
}

DEVICE void store_word(SharedAddress to, uint32 word) { asm volatile("st.shared.u32 [%0], %1;" ::"r"(to), "r"(word)); }

DEVICE void store_16_bytes(SharedAddress to, const uint32* words) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// Loads four matrices of 8 rows by 16 bytes. Each thread of the warp gives the address of one row.
template <bool TRANSPOSED = false> DEVICE void load_matrices(uint32 (&m)[4], SharedAddress row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row));
}

DEVICE uint32 to_tf32(uint32 word) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(bit_cast<float>(word)));
  return word;
}

#else
#include "mma_emulation.h"
#endif

// Loads an operand's fragments, rounded to nearest if they are TF32: the tensor cores alone would truncate.
template <class Element> DEVICE void load_operand(uint32 (&m)[4], SharedAddress row) {
  load_matrices(m, row);
  if constexpr (is_same<Element, float>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) m[i] = to_tf32(m[i]);
  }
}

// The row and the 16-byte chunk whose address a thread gives to ldmatrix, for 16 rows of A or 16 columns of B.
DEVICE int row_of_a() { return threadIdx.x % 16; }
DEVICE int chunk_in_a() { return threadIdx.x / 16 % 2; }
DEVICE int row_of_b() { return threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8; }
DEVICE int chunk_in_b() { return threadIdx.x / 8 % 2; }

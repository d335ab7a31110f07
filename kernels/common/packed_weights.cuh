// Constant weights on their way from memory to registers, and there to the type that tensor cores take.
//
// Positions have 64 bits, so that the compiler can fold the constant parts of addresses.
//
// A warp fetches a fragment: a group of 16 stored columns, by a step of 64 along K. Each thread gets four octets, which
// are 8 weights of one column that are adjacent along K. Thread t has the columns t / 4 and 8 further ("lower"), each
// from 8 * (t % 4) on in both "parts", the halves of the step. onnxgpu/planner/passes/weight_packing.py packs them.
#pragma once
#include "fragments.cuh"

template <class Element> using Octet = Packed<uint32, 2 * sizeof(Element)>;

// Weights are read once, so they pass the L1 cache by. This is no ld.global.nc, which the compiler may move past a wait.
// L2 fetches the whole line, whose other half the next load wants.
template <int WORDS> DEVICE void stream(uint32* words, const void* from) {
#ifdef __CUDACC_RTC__
  if constexpr (WORDS == 4)
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from));
  else if constexpr (WORDS == 2) asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
  else asm volatile("ld.global.u32 %0, [%1];" : "=r"(words[0]) : "l"(from));
#else
  const auto loaded = load<WORDS>(static_cast<const uint32*>(from));
  for (int i = 0; i < WORDS; ++i) words[i] = loaded[i];
#endif
}

template <class T> DEVICE float half_of(uint32 pair, int half) { return decode(bit_cast<T>(uint16(pair >> 16 * half))); }

// Arithmetic on pairs of float16. The host's is exact in float32 before it rounds, for the operands used here.
#ifdef __CUDACC_RTC__
DEVICE uint32 pair_fma(uint32 a, uint32 b, uint32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE uint32 pair_product(uint32 a, uint32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE uint32 masked_or(uint32 word, uint32 mask, uint32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

DEVICE uint32 both_halves(uint32 pair, int half) { return __byte_perm(pair, 0, half ? 0x3232 : 0x1010); }

// Each of the four low nibbles of `picks` is below 8, and picks a byte. __byte_perm would mask them once more.
DEVICE uint32 picked_bytes(uint32 low, uint32 high, uint32 picks) {
  uint32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(picks));
  return word;
}

DEVICE uint32 rounded_to_tf32(float x) {
  uint32 word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
  return word;
}
#else
DEVICE uint32 pair_fma(uint32 a, uint32 b, uint32 c) {
  auto half = [=](int i) { return half_of<float16>(a, i) * half_of<float16>(b, i) + half_of<float16>(c, i); };
  return encode_pair<float16>(half(0), half(1));
}

DEVICE uint32 pair_product(uint32 a, uint32 b) { return pair_fma(a, b, 0x80008000u); }
DEVICE uint32 masked_or(uint32 word, uint32 mask, uint32 bits) { return (word & mask) | bits; }
DEVICE uint32 both_halves(uint32 pair, int half) { return (pair >> 16 * half & 0xffff) * 0x10001u; }
DEVICE uint32 rounded_to_tf32(float x) { return (bit_cast<uint32>(x) + (x == x ? 0x1000 : 0)) & ~0x1fffu; }

DEVICE uint32 picked_bytes(uint32 low, uint32 high, uint32 picks) {
  uint32 word = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    const uint32 byte = (picks & 4 ? high : low) >> 8 * (picks & 3) & 0xff;
    word |= (picks & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;  // as prmt does, a pick from 8 on spreads the sign
  }
  return word;
}
#endif

// Two float16 that are both -n, for an n from 1 to 2047.
template <int N, int EXPONENT = 10> constexpr uint32 NEGATIVE_PAIR =
    N >> EXPONENT ? (0x8000 | (15 + EXPONENT) << 10 | (N << (10 - EXPONENT) & 0x3ff)) * 0x10001u : NEGATIVE_PAIR<N, EXPONENT - 1>;
template <int N> constexpr uint32 NEGATIVE_PAIR<N, -1> = 0;

// 16-bit weights as [steps, COLUMNS, 64], which is the copy that the kernels for many rows read too.
template <class Element, int COLUMNS> struct PlainWeights {
  const Element* values;

  struct Fragment { Octet<Element> octets[2][2]; };

  DEVICE void fetch(Fragment& fragment, int64 group, int64 step, int thread) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int64 column = 16 * group + 8 * lower + thread / 4;
      const Element* row = values + (COLUMNS % 16 == 0 || column < COLUMNS ? column : 0) * 64 + thread % 4 * 8;
#pragma unroll
      for (int part = 0; part < 2; ++part) stream<4>(fragment.octets[part][lower].items, row + step * COLUMNS * 64 + 32 * part);
    }
  }

  static DEVICE Octet<Element> octet(const Fragment& fragment, int part, int lower) { return fragment.octets[part][lower]; }
};

// One byte of each of 16 levels.
template <uint32 A, uint32 B, uint32 C, uint32 D> struct BytePlane {
  static DEVICE uint32 look_up(uint32 places, uint32 halves) {
    return picked_bytes(picked_bytes(A, B, places), picked_bytes(C, D, places), halves);
  }
};

// A table that 4-bit codes stand for, as the two bytes of float16 or the upper three of float32. It stays in registers.
template <class... Planes> struct Levels {
  // Returns one of the four pairs of levels that a word's codes stand for. Two pairs share their lookups.
  template <int PAIR> static DEVICE auto pair(uint32 word) {
    const uint32 places = (word & 0x77777777u) >> PAIR / 2 * 16, halves = masked_or(word >> 1, 0x44444444u, 0x32103210u) >> PAIR / 2 * 16;
    const uint32 bytes[] = {Planes::look_up(places, halves)...};
    constexpr int TOP = sizeof...(Planes) - 1;
    const uint32 upper = picked_bytes(bytes[TOP - 1], bytes[TOP], PAIR % 2 ? 0x7362 : 0x5140);
    if constexpr (TOP == 1) {
      return upper;
    } else {  // the lowest byte repeats the next, far below what TF32 keeps
      constexpr uint32 LOWER = 0x11 * (4 + PAIR % 2 * 2);
      return Packed<uint32, 2>{{picked_bytes(upper, bytes[0], 0x1000 + LOWER), picked_bytes(upper, bytes[0], 0x3211 + LOWER)}};
    }
  }
};

template <class Code> constexpr bool IS_TABLE = false;
template <class... Planes> constexpr bool IS_TABLE<Levels<Planes...>> = true;

constexpr int STORED_ZEROS = -1024;

// Weights that are (code - zero) * scale, or Levels times a scale, with a scale for each BLOCK of a column.
//
//   codes   [groups, STEPS, loads, 32 threads, up to 4 words]. A thread's words hold its 16 pairs of codes, by part,
//           then lower, then K. The two codes of a pair lie 16 bits apart, but those of Levels side by side.
//   scales  [groups, blocks, 8 columns]: the scale of that column and of the lower one, then any zeros of theirs.
//
// If STAGGERED, a column's first block may be shorter, so an octet may lie in two. The scales then have one more block,
// and after it an entry with the length of each column's first.
template <class Element, class Code, class Scale, int BITS, int STEPS, int BLOCK, int ZERO, bool STAGGERED = false> struct EncodedWeights {
  const uint32* codes;
  const Scale* scales;

  using Decoded = Element;
  static constexpr bool HAS_ZEROS = ZERO == STORED_ZEROS;
  static constexpr int LOAD_WORDS = BITS < 4 ? BITS : 4, PAIRS_PER_WORD = 16 / BITS, BLOCKS = (STEPS * 64 + BLOCK - 1) / BLOCK + 2 * STAGGERED;
  static constexpr int SCALES = HAS_ZEROS ? 4 : 2, SCALE_WORDS = SCALES * sizeof(Scale) / 4, SCALE_PARTS = BLOCK % 64 || STAGGERED ? 2 : 1;
  // If STAGGERED, a part's scales are followed by the next block's, the first blocks' lengths, and its k modulo BLOCK.
  static constexpr int LENGTH_WORDS = sizeof(Scale) / 2, PART_WORDS = STAGGERED ? 2 * SCALE_WORDS + LENGTH_WORDS + 1 : SCALE_WORDS;

  struct Fragment { uint32 codes[BITS], scales[SCALE_PARTS][PART_WORDS]; };

  DEVICE void fetch(Fragment& fragment, int64 group, int64 step, int thread) const {
    const uint32* own_codes = codes + group * (STEPS * 32 * BITS) + thread * LOAD_WORDS;
    const Scale* own_scales = scales + group * (BLOCKS * 8 * SCALES) + thread / 4 * SCALES;
#pragma unroll
    for (int word = 0; word < BITS; word += LOAD_WORDS) stream<LOAD_WORDS>(fragment.codes + word, own_codes + (step * BITS + word) * 32);
#pragma unroll
    for (int part = 0; part < SCALE_PARTS; ++part) {
      const int64 block = 32 % BLOCK == 0 ? (2 * step + part) * (32 / BLOCK) + thread % 4 * 8 / BLOCK
                                          : uint32(64 * step + 32 * part + (BLOCK % 32 ? thread % 4 * 8 : 0)) / BLOCK;
      stream<SCALE_WORDS>(fragment.scales[part], own_scales + block * (8 * SCALES));
      if constexpr (STAGGERED) {
        stream<SCALE_WORDS>(fragment.scales[part] + SCALE_WORDS, own_scales + (block + 1) * (8 * SCALES));
        stream<LENGTH_WORDS>(fragment.scales[part] + 2 * SCALE_WORDS, own_scales + (BLOCKS - 1) * (8 * SCALES));
        fragment.scales[part][PART_WORDS - 1] = uint32(64 * step + 32 * part + thread % 4 * 8) % BLOCK;
      }
    }
  }

  // Picks a part at run time, which an index could do only through local memory.
  static DEVICE Fragment with_first_part(Fragment fragment, bool is_second) {
#pragma unroll
    for (int i = 0; i < BITS / 2; ++i) fragment.codes[i] = is_second ? fragment.codes[BITS / 2 + i] : fragment.codes[i];
#pragma unroll
    for (int i = 0; i < PART_WORDS; ++i) fragment.scales[0][i] = is_second ? fragment.scales[SCALE_PARTS - 1][i] : fragment.scales[0][i];
    return fragment;
  }

  // Two codes less a fixed zero, which float16 holds exactly, or their levels.
  template <int SHIFT> static DEVICE auto centred_pair(uint32 word) {
    if constexpr (IS_TABLE<Code>) {
      return Code::template pair<SHIFT / BITS>(word);
    } else if constexpr (!is_same<decltype(decode(Code{})), float>) {  // set into the low bits of 1024, from which one multiply-add frees them
      constexpr int LOW = SHIFT % 8;
      const uint32 raised = masked_or(word >> (SHIFT - LOW), (((1u << BITS) - 1) << LOW) * 0x10001u, 0x64006400u);
      constexpr int OFFSET = (1024 >> LOW) + (HAS_ZEROS ? 0 : ZERO);
      constexpr uint32 ADDEND = OFFSET < 0 ? NEGATIVE_PAIR<OFFSET < 0 ? -OFFSET : 0> ^ 0x80008000u : NEGATIVE_PAIR<OFFSET < 0 ? 0 : OFFSET>;
      return pair_fma(raised, ((15 - LOW) << 10) * 0x10001u, ADDEND);
    } else if constexpr (is_same<Code, float4e2m1>) {  // set into the fields of a float16, it is 2^14 times too small
      return pair_product((word >> SHIFT & 0x00080008u) << 12 | (word >> SHIFT & 0x00070007u) << 9, 0x74007400u);
    } else if constexpr (is_same<Code, float8e5m2>) {
      return word << (8 - SHIFT) & 0xff00ff00u;
    } else {
#if __CUDA_ARCH__ >= 890
      if constexpr (is_same<Code, float8e4m3fn>) {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(uint16(__byte_perm(word, 0, SHIFT ? 0x31 : 0x20))));
        return word;
      }
#endif
      return encode_pair<float16>(decode(Code{uint8(word >> SHIFT)}), decode(Code{uint8(word >> (16 + SHIFT))}));
    }
  }

  static DEVICE float parameter(const uint32* words, int i) {
    if constexpr (is_same<Scale, float>) return bit_cast<float>(words[i]);
    else return half_of<Scale>(words[i / 2], i % 2);
  }

  // The scale (0) or the zero (2) of an octet's k-th weight.
  static DEVICE float parameter_at(const uint32* words, int which, int lower, int k) {
    const float own = parameter(words, which + lower);
    if constexpr (!STAGGERED) {
      return own;
    } else {
      const float left_in_block = parameter(words + 2 * SCALE_WORDS, lower) - float(words[PART_WORDS - 1]);
      return k < left_in_block ? own : parameter(words + SCALE_WORDS, which + lower);
    }
  }

  static DEVICE float item_of(uint32 pair, int i) { return half_of<float16>(pair, i); }
  static DEVICE float item_of(const Packed<uint32, 2>& pair, int i) { return bit_cast<float>(pair.items[i]); }

  template <int PAIR = 0> static DEVICE void decode_pairs(Octet<Element>& octet, const Fragment& fragment, int part, int lower) {
    const uint32* parameters = fragment.scales[part % SCALE_PARTS];
    uint32 word = fragment.codes[(8 * part + 4 * lower + PAIR) / PAIRS_PER_WORD];
    if (BITS == 2) word >>= 8 * lower;
    auto pair = centred_pair<PAIR % PAIRS_PER_WORD * BITS>(word);
    if constexpr (is_same<Element, float16> && is_same<Scale, float16> && !STAGGERED) {
      if constexpr (HAS_ZEROS) pair = pair_fma(both_halves(parameters[1], lower), NEGATIVE_PAIR<1>, pair);
      octet.items[PAIR] = pair_product(pair, both_halves(parameters[0], lower));
    } else {
      float weights[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        weights[i] = item_of(pair, i);
        if constexpr (HAS_ZEROS) weights[i] -= parameter_at(parameters, 2, lower, 2 * PAIR + i);
        weights[i] *= parameter_at(parameters, 0, lower, 2 * PAIR + i);
        if constexpr (is_same<Element, float>) octet.items[2 * PAIR + i] = rounded_to_tf32(weights[i]);
      }
      if constexpr (!is_same<Element, float>) octet.items[PAIR] = encode_pair<Element>(weights[0], weights[1]);
    }
    if constexpr (PAIR < 3) decode_pairs<PAIR + 1>(octet, fragment, part, lower);
  }

  static DEVICE Octet<Element> octet(const Fragment& fragment, int part, int lower) {
    Octet<Element> octet;
    decode_pairs(octet, fragment, part, lower);
    return octet;
  }
};

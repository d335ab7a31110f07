// Element types in memory: `decode` gives the value to compute with, and `encode<T>` rounds to nearest even.
#pragma once
#include "platform.cuh"

enum class Specials { ieee, nan_only, nan_is_negative_zero, none };

template <class Bits, int EXPONENT, int MANTISSA, int BIAS, Specials SPECIALS> struct Minifloat {
  Bits bits;
  static constexpr uint32 SIGN = 1u << (EXPONENT + MANTISSA), INFINITE = SIGN - (1u << MANTISSA);
  static constexpr uint32 LARGEST = SPECIALS == Specials::ieee ? INFINITE - 1 : SIGN - 1 - (SPECIALS == Specials::nan_only);

  DEVICE float value() const {
#if __CUDA_ARCH__ >= 890
    if constexpr (EXPONENT + MANTISSA == 7 && SPECIALS != Specials::nan_is_negative_zero) {
      uint32 x, halves = bits << 8;  // e5m2 is the upper byte of a float16
      if constexpr (EXPONENT == 4) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16(bits)));
      asm("cvt.f32.f16 %0, %1;" : "=r"(x) : "h"(uint16(halves)));
      return bit_cast<float>(x | uint32(bits) << 24 & 0x80000000u);  // the conversions drop a NaN's sign
    }
#endif
    const uint32 magnitude = bits & (SIGN - 1), sign = bits & SIGN ? 0x80000000u : 0;
    if (SPECIALS == Specials::nan_is_negative_zero && bits == SIGN) return bit_cast<float>(0x7fc00000u);
    if (magnitude > LARGEST)
      return bit_cast<float>(sign | (SPECIALS == Specials::ieee && magnitude == INFINITE ? 0x7f800000u : 0x7fc00000u));
    if (magnitude >> MANTISSA) return bit_cast<float>(sign | ((magnitude << (23 - MANTISSA)) + (uint32(127 - BIAS) << 23)));
    return bit_cast<float>(sign | bit_cast<uint32>(magnitude * bit_cast<float>(uint32(128 - BIAS - MANTISSA) << 23)));
  }

  // Too large a value becomes infinity, or else NaN, or else the largest, as the type allows.
  static DEVICE Minifloat from(float x) {
    const uint32 sign = bit_cast<uint32>(x) >> 31 ? SIGN : 0, wide = bit_cast<uint32>(x) & 0x7fffffffu;
    const uint32 nan = SPECIALS == Specials::nan_is_negative_zero ? SIGN
                       : SPECIALS == Specials::none               ? sign ^ SIGN
                       : SPECIALS == Specials::ieee               ? sign | INFINITE | 1u << (MANTISSA - 1)
                                                                  : sign | (SIGN - 1);
    if (x != x) return {Bits(nan)};
    constexpr int DROPPED = 23 - MANTISSA;
    uint32 magnitude;
    if (wide < uint32(128 - BIAS) << 23) magnitude = uint32(rintf(fabsf(x) * bit_cast<float>(uint32(126 + BIAS + MANTISSA) << 23)));
    else magnitude = (wide - (uint32(127 - BIAS) << 23) + (1u << (DROPPED - 1)) - 1 + (wide >> DROPPED & 1)) >> DROPPED;
    if (magnitude > LARGEST)
      return {Bits(SPECIALS == Specials::ieee ? sign | INFINITE : SPECIALS == Specials::none ? sign | LARGEST : nan)};
    return {Bits(SPECIALS == Specials::nan_is_negative_zero && !magnitude ? 0 : sign | magnitude)};
  }
};

using float8e4m3fn = Minifloat<uint8, 4, 3, 7, Specials::nan_only>;
using float8e4m3fnuz = Minifloat<uint8, 4, 3, 8, Specials::nan_is_negative_zero>;
using float8e5m2 = Minifloat<uint8, 5, 2, 15, Specials::ieee>;
using float8e5m2fnuz = Minifloat<uint8, 5, 2, 16, Specials::nan_is_negative_zero>;
using float6e2m3 = Minifloat<uint8, 2, 3, 1, Specials::none>;
using float6e3m2 = Minifloat<uint8, 3, 2, 3, Specials::none>;
using float4e2m1 = Minifloat<uint8, 2, 1, 1, Specials::none>;

struct float8e8m0 {  // a bare power of two
  uint8 bits;
  DEVICE float value() const { return bit_cast<float>(bits == 255 ? 0x7fc00000u : bits ? uint32(bits) << 23 : 0x00400000u); }
  static DEVICE float8e8m0 from(float x) {
    const uint32 wide = bit_cast<uint32>(x);
    return {uint8(!(x > 0) || wide >= 0x7f400000u ? 255 : wide <= 0x00400000u ? 0 : (wide + 0x00400000u) >> 23)};
  }
};

#ifdef __CUDACC_RTC__
struct float16 {
  uint16 bits;
  DEVICE float value() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  static DEVICE float16 from(float x) {
    uint16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return {bits};
  }
};
#else
using float16 = Minifloat<uint16, 5, 10, 15, Specials::ieee>;
#endif

struct bfloat16 {
  uint16 bits;
  DEVICE float value() const { return bit_cast<float>(uint32(bits) << 16); }
  static DEVICE bfloat16 from(float x) {
    const uint32 wide = bit_cast<uint32>(x);
    return {uint16(x != x ? wide >> 16 | 0x40 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }
};

template <class Byte, int BITS> struct SmallInteger {  // in the low bits of a byte
  uint8 bits;
  DEVICE Byte value() const { return Byte(Byte(bits << (8 - BITS)) >> (8 - BITS)); }
  static DEVICE SmallInteger from(Byte x) { return {uint8(x & ((1 << BITS) - 1))}; }
};

using int4bit = SmallInteger<int8, 4>;
using uint4bit = SmallInteger<uint8, 4>;
using int2bit = SmallInteger<int8, 2>;
using uint2bit = SmallInteger<uint8, 2>;

struct alignas(8) complex64 { float real, imaginary; };
struct alignas(16) complex128 { double real, imaginary; };

template <class T, class = void> constexpr bool is_encoded = false;
template <class T> constexpr bool is_encoded<T, decltype(void(T::bits))> = true;

template <class T> DEVICE auto decode(T x) {
  if constexpr (is_encoded<T>) return x.value();
  else return x;
}

template <class T, class Value> DEVICE T encode(Value x) {
  if constexpr (is_encoded<T>) return T::from(x);
  else return x;
}

// Two narrow floats in one word, the first in the low half.
template <class T> DEVICE uint32 encode_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32 word;
  if constexpr (is_same<T, float16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return T::from(low).bits | uint32(T::from(high).bits) << 16;
#endif
}

// Adjacent elements that move in one access. Narrow ones stay in whole words, which keeps the accesses wide.
template <class T, int COUNT, bool IN_WORDS = (sizeof(T) < 4 && sizeof(T) * COUNT >= 4)> struct Packed;

template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Packed<T, COUNT, false> {
  T items[COUNT];
  DEVICE auto operator[](int i) const { return decode(items[i]); }
  template <class Value> DEVICE void fill(const Value* values) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) items[i] = encode<T>(values[i]);
  }
};

// Any byte but 0 is true. Read as a C++ bool, it would be taken for 0 or 1.
template <int COUNT> struct alignas(COUNT) Packed<bool, COUNT, false> {
  uint8 bytes[COUNT];
  DEVICE bool operator[](int i) const { return bytes[i] != 0; }
  template <class Value> DEVICE void fill(const Value* values) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) bytes[i] = bool(values[i]);
  }
};

template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Packed<T, COUNT, true> {
  static constexpr int PER_WORD = 4 / sizeof(T);
  uint32 words[COUNT / PER_WORD];

  DEVICE auto operator[](int i) const {
    const uint32 word = words[i / PER_WORD] >> (i % PER_WORD * 8 * sizeof(T));
    if constexpr (is_same<T, bool>) return uint8(word) != 0;
    else if constexpr (sizeof(T) == 1) return decode(bit_cast<T>(uint8(word)));
    else return decode(bit_cast<T>(uint16(word)));
  }

  template <class Value> DEVICE void fill(const Value* values) {
#pragma unroll
    for (int w = 0; w < COUNT / PER_WORD; ++w) {
      if constexpr (is_same<T, float16> || is_same<T, bfloat16>) {
        words[w] = encode_pair<T>(values[2 * w], values[2 * w + 1]);
      } else {
        words[w] = 0;
#pragma unroll
        for (int i = 0; i < PER_WORD; ++i) {
          const T item = encode<T>(values[w * PER_WORD + i]);
          if constexpr (sizeof(T) == 1) words[w] |= uint32(bit_cast<uint8>(item)) << 8 * i;
          else words[w] |= uint32(bit_cast<uint16>(item)) << 16 * i;
        }
      }
    }
  }
};

// The even or the odd ones of twice as many adjacent elements.
template <class T, int COUNT, int SIDE> struct EveryOther {
  Packed<T, 2 * COUNT> both;
  DEVICE auto operator[](int i) const { return both[2 * i + SIDE]; }
};

template <int COUNT, class T> DEVICE Packed<T, COUNT> load(const T* at, bool mask = true) {
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDA_ARCH__)
  // When GCC 12 vectorises a gather whose index comes from a comparison, it takes true for -1. So it must not see one.
  if constexpr (COUNT == 1) asm("" : "+r"(at));
#endif
  Packed<T, COUNT> packed = {};
  if (mask) packed = *reinterpret_cast<const Packed<T, COUNT>*>(at);
  return packed;
}

template <int COUNT, class T, class Value> DEVICE void store(T* at, const Value* values) {
  Packed<T, COUNT> packed;
  packed.fill(values);
  *reinterpret_cast<Packed<T, COUNT>*>(at) = packed;
}

// The scalar functions of expressions. onnxgpu/ir/folding.py gives the same meanings on constants.
// None of them traps, whatever its operands: both sides of a `where` are always evaluated.
#pragma once
#include "storage.cuh"

template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <bool FIRST, class A, class B> struct Either { using type = A; };
template <class A, class B> struct Either<false, A, B> { using type = B; };
template <class T> using Unsigned = typename Either<sizeof(T) <= 4, uint32, uint64>::type;  // arithmetic wraps in it

template <class Narrow, class T> DEVICE auto rounded(T x) { return decode(encode<Narrow>(x)); }

// Rounds to odd, so that rounding again to a narrow float is the same as rounding once.
DEVICE float to_float_for_narrowing(double x) {
  const float nearest = float(x);
  if (double(nearest) == x || x != x) return nearest;
  return bit_cast<float>((bit_cast<uint32>(nearest) - (fabs(double(nearest)) > fabs(x))) | 1u);
}

// Truncates and saturates, and NaN gives 0. Types under 32 bits then wrap.
template <class T, class Float> DEVICE T to_integer(Float x) {
  if constexpr (sizeof(T) < 4) {
    return T(to_integer<int32>(x));
  } else {
#ifdef __CUDACC_RTC__
    if constexpr (sizeof(T) == 4 && sizeof(Float) == 4) return is_signed<T> ? T(__float2int_rz(x)) : T(__float2uint_rz(x));
#endif
    constexpr T HIGHEST = T(Unsigned<T>(-1) >> is_signed<T>), LOWEST = T(~HIGHEST);
    return x != x ? T(0) : x >= Float(HIGHEST) ? HIGHEST : x <= Float(LOWEST) ? LOWEST : T(x);
  }
}

template <class Vector> DEVICE float lane_as_float(const Vector& bytes, int lane) { return bytes[lane]; }

#if __CUDA_ARCH__ >= 610
// A GPU converts 32 bits four times as fast as 8. A dot product picks the byte, so that the compiler sees 32 bits.
template <class T, int COUNT> DEVICE float lane_as_float(const Packed<T, COUNT, true>& bytes, int lane) {
  int32 byte;
  if constexpr (is_signed<T>) asm("dp4a.s32.s32 %0, %1, %2, 0;" : "=r"(byte) : "r"(bytes.words[lane / 4]), "r"(1 << lane % 4 * 8));
  else asm("dp4a.u32.u32 %0, %1, %2, 0;" : "=r"(byte) : "r"(bytes.words[lane / 4]), "r"(1 << lane % 4 * 8));
  return byte;
}
#endif

template <class T> DEVICE T op_max(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || a != a ? a : b;
}

template <class T> DEVICE T op_min(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, float>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a < b || a != a ? a : b;
}

template <class T> DEVICE T op_neg(T a) {
  if constexpr (is_float<T>) return -a;
  else return T(0 - Unsigned<T>(a));
}

template <class T> DEVICE T op_div(T a, T b) {
  if constexpr (is_float<T>) return a / b;
  else return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? op_neg(a) : T(a / b);
}

#define DEFINE_UNARY(name, function)                         \
  DEVICE float op_##name(float a) { return function##f(a); } \
  DEVICE double op_##name(double a) { return function(a); }
DEFINE_UNARY(abs, fabs) DEFINE_UNARY(floor, floor) DEFINE_UNARY(ceil, ceil) DEFINE_UNARY(rint, rint)
DEFINE_UNARY(sqrt, sqrt) DEFINE_UNARY(exp, exp) DEFINE_UNARY(expm1, expm1) DEFINE_UNARY(log, log)
DEFINE_UNARY(log1p, log1p) DEFINE_UNARY(erf, erf) DEFINE_UNARY(sin, sin) DEFINE_UNARY(cos, cos) DEFINE_UNARY(tan, tan)
DEFINE_UNARY(asin, asin) DEFINE_UNARY(acos, acos) DEFINE_UNARY(atan, atan) DEFINE_UNARY(sinh, sinh)
DEFINE_UNARY(cosh, cosh) DEFINE_UNARY(tanh, tanh) DEFINE_UNARY(asinh, asinh) DEFINE_UNARY(acosh, acosh)
DEFINE_UNARY(atanh, atanh)

DEVICE float op_pow(float a, float b) { return powf(a, b); }
DEVICE double op_pow(double a, double b) { return pow(a, b); }
DEVICE float op_rem(float a, float b) { return fmodf(a, b); }
DEVICE double op_rem(double a, double b) { return fmod(a, b); }

template <class T> DEVICE T op_abs(T a) { return is_signed<T> && a < T(0) ? op_neg(a) : a; }
template <class T> DEVICE T op_rem(T a, T b) { return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b); }

template <class T> DEVICE T op_mod(T a, T b) {
  const T rest = op_rem(a, b);
  if constexpr (is_float<T>)
    if (rest == 0) return b < 0 ? T(-0.0) : T(0);
  return rest != 0 && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

template <class T> DEVICE T op_floordiv(T a, T b) { return T(op_div(a, b) - (op_mod(a, b) != op_rem(a, b))); }

template <class T> DEVICE T op_pow(T base, T exponent) {
  if (is_signed<T> && exponent < T(0)) return base == 1 || base == T(-1) ? exponent & 1 ? base : T(1) : T(0);
  Unsigned<T> result = 1, square = base;
  for (; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) result *= square;
  return T(result);
}

template <class T> DEVICE T op_shift_left(T a, T b) { return Unsigned<T>(b) < 8 * sizeof(T) ? T(Unsigned<T>(a) << b) : T(0); }

template <class T> DEVICE T op_shift_right(T a, T b) {
  return Unsigned<T>(b) < 8 * sizeof(T) ? T(a >> b) : is_signed<T> && a < T(0) ? T(-1) : T(0);
}

DEVICE float op_fma(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float op_fmax(float a, float b) { return fmaxf(a, b); }

// rint(a) + whole, at the rate of additions. From 2^22 on it is only near that, which a quantiser saturates anyway.
DEVICE float op_rint_plus(float a, float whole) {
  constexpr float NO_FRACTION = 12582912;  // 1.5 * 2^23, around which floats are the whole numbers
  return __fadd_rn(a, NO_FRACTION) + (whole - NO_FRACTION);
}

#if __CUDA_ARCH__ >= 890
template <class T> constexpr bool converts_in_pairs = true;
#elif __CUDA_ARCH__ >= 750
template <class T> constexpr bool converts_in_pairs = !is_encoded<T>;
#else
template <class T> constexpr bool converts_in_pairs = false;
#endif

// The nearest finite values of int8, uint8, float8e4m3fn or float8e5m2, in a word's lower half, below the lower half of
// `above`. As an integer, NaN gives 0.
template <class T> DEVICE uint32 saturated_pair(float low, float high, uint32 above = 0) {
  if constexpr (!converts_in_pairs<T>) {
    auto nearest = [](float x) -> uint32 {
      if constexpr (is_encoded<T>) return T::from(op_min(op_max(x, -T{T::LARGEST}.value()), T{T::LARGEST}.value())).bits;
      else return uint8(op_min(op_max(to_integer<int32>(rintf(x)), is_signed<T> ? -128 : 0), is_signed<T> ? 127 : 255));
    };
    return nearest(low) | nearest(high) << 8 | above << 16;
  }
#ifdef __CUDACC_RTC__
  else if constexpr (is_encoded<T>) {
    uint16 pair;
    if constexpr (is_same<T, float8e4m3fn>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    uint32 word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(pair), "h"(uint16(above)));
    return word;
  } else {
    const int32 a = __float2int_rn(high), b = __float2int_rn(low);
    if constexpr (is_signed<T>) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(a), "r"(b));
    else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(a), "r"(b));
    return above;
  }
#endif
}

template <class T> DEVICE T saturated(float x) { return bit_cast<T>(uint8(saturated_pair<T>(x, 0))); }

template <int COUNT, class T> DEVICE void store_saturated(T* at, const float* x) {
  if constexpr (COUNT == 1) {
    *at = saturated<T>(x[0]);
  } else if constexpr (COUNT == 2) {
    *reinterpret_cast<uint16*>(at) = saturated_pair<T>(x[0], x[1]);
  } else {
    Packed<T, COUNT> packed;
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) packed.words[i / 4] = saturated_pair<T>(x[i], x[i + 1], saturated_pair<T>(x[i + 2], x[i + 3]));
    *reinterpret_cast<Packed<T, COUNT>*>(at) = packed;
  }
}

// A nonnegative index over a size known only at run time. The host packs the reciprocal's shift above its multiplier.
template <class T> DEVICE T divide_by_size(T a, T size, uint64 reciprocal) {
  if constexpr (sizeof(T) == 4) return T(uint64(uint32(a)) * uint32(reciprocal) >> uint32(reciprocal >> 32));
  else return T(uint64(a) / uint64(size));
}

// Quicker forms for results of 16 bits or fewer. Their error is far below those types' rounding.
#ifdef __CUDACC_RTC__
DEVICE float quick_exp2(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float quick_sqrt(float a) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float quick_reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float quick_log2(float a) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(a));
  return a;
}

// The wide forms also hold near float32's limits, which bfloat16 shares. They take a few more instructions, but no branch.
DEVICE float wide_exp2(float a) {
  asm("ex2.approx.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float wide_sqrt(float a) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float wide_div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#else
DEVICE float quick_log2(float a) { return logf(a) * 1.442695f; }
DEVICE float wide_exp2(float a) { return exp2f(a); }
DEVICE float wide_sqrt(float a) { return sqrtf(a); }
DEVICE float wide_div(float a, float b) { return a / b; }
DEVICE float quick_exp2(float a) { return exp2f(a); }
DEVICE float quick_sqrt(float a) { return sqrtf(a); }
DEVICE float quick_reciprocal(float a) { return 1 / a; }
#endif

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float quick_exp(float a) { return quick_exp2(a * LOG2_E); }
DEVICE float quick_div(float a, float b) { return a * quick_reciprocal(b); }

DEVICE float quick_tanh(float a) { return fabsf(a) < 0.005f ? a : 1 - 2 * quick_reciprocal(1 + quick_exp2(a * (2 * LOG2_E))); }

// The polynomial fits -log2(erfc(x)) / x. Relative errors: 7e-5 in erf, and up to 2.9, 3e-4 in 1 - erf, as GELU needs.
DEVICE float quick_erf(float a) {
  const float x = fabsf(a), slope = (((2.1502404e-3f * x - 2.5984004e-2f) * x + 0.14373936f) * x + 0.92041481f) * x + 1.6278033f;
  return copysignf(1 - quick_exp2(-x * slope), a);
}

DEVICE float wide_exp(float a) { return wide_exp2(a * LOG2_E); }
DEVICE float wide_erf(float a) { return fabsf(a) < 0.005f ? a * 1.1283792f : quick_erf(a); }

// The hardware's logarithm and exponential have an absolute error, so series take over where the result is near zero.
DEVICE float log_of(float a, float a_less_one) {
  const float d = a_less_one;
  return fabsf(d) < 0.0625f ? (((-0.25f * d + 1.0f / 3) * d - 0.5f) * d + 1) * d : quick_log2(a) * (1 / LOG2_E);
}

DEVICE float quick_log(float a) { return log_of(a, a - 1); }
DEVICE float quick_log1p(float a) { return log_of(1 + a, a); }
DEVICE float quick_expm1(float a) { return fabsf(a) < 0.03125f ? ((a * (1.0f / 6) + 0.5f) * a + 1) * a : quick_exp(a) - 1; }

DEVICE float quick_pow(float a, float b) {
  const float size = fabsf(a) == 1 && b == b ? 1 : wide_exp(b * quick_log(fabsf(a)));
  const bool is_whole = rintf(b) == b, is_odd = is_whole && rintf(b * 0.5f) * 2 != b;
  const float power = is_odd ? copysignf(size, a) : a < 0 && a * 0.5f != a && !is_whole ? bit_cast<float>(0x7fc00000u) : size;
  return a == 1 || b == 0 ? 1 : power;
}

// sin(a + half_turns * pi), to a relative 2e-6 for every float16, and never over 1. Larger arguments would need more of pi.
DEVICE float turned_sine(float a, float half_turns) {
  constexpr float NO_FRACTION = 12582912, INVERSE_PI = 0.31830987f;
  const float nearest = half_turns ? __fadd_rn(fmaf(a, INVERSE_PI, half_turns), NO_FRACTION) : fmaf(a, INVERSE_PI, NO_FRACTION);
  const float taken = nearest - NO_FRACTION - half_turns;
  const float rest = fmaf(taken, -1.5099580e-7f, fmaf(taken, -3.1415925f, a)), square = rest * rest;
  const float sine = (((-1.85355656e-4f * square + 8.31407578e-3f) * square - 0.166658403f) * square + 1) * rest;
  return bit_cast<float>(bit_cast<uint32>(sine) ^ bit_cast<uint32>(nearest) << 31);
}

DEVICE float quick_sin(float a) { return turned_sine(a, 0); }
DEVICE float quick_cos(float a) { return turned_sine(a, 0.5f); }
DEVICE float quick_tan(float a) { return quick_div(quick_sin(a), quick_cos(a)); }

struct Fault {
  uint32 site;  // 0 while there is none
  int64 value, bound;
};

struct FaultSite {
  Fault* record;
  uint32 number;
};

// An index from the data. Out of range, it leaves a record for the host and gives 0, so that no access goes astray.
template <class T> DEVICE int64 checked(T position, int64 bound, bool is_live, const FaultSite& site) {
  const int64 from_start = is_signed<T> && position < T(0) ? int64(position) + bound : int64(position);
  if (uint64(from_start) < uint64(bound)) return from_start;
  if (is_live && atomicCAS(&site.record->site, 0u, site.number) == 0)
    site.record->value = int64(position), site.record->bound = bound;
  return 0;
}

// The kernels' `lanes` on a CPU: a compiler vector, 16 wide with USE_AVX512, 8 with USE_AVX2,
// else 4.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "kernels/args.h"

#define DEVICE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#ifdef USE_AVX512
#include <immintrin.h>
enum { LANES = 16 };
#elif defined(USE_AVX2)
#include <immintrin.h>
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

enum { HOLDS_ROWS = false }; // the first cache serves a second pass as fast as registers would

typedef float lanes __attribute__((vector_size(LANES * 4)));
typedef uint32_t lane_bits __attribute__((vector_size(LANES * 4)));
typedef uint16_t lane_halves __attribute__((vector_size(LANES * 2)));

DEVICE unsigned float_bits(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

DEVICE float float_from_bits(unsigned bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Subtracting zero changes no value, not even -0.
DEVICE lanes lanes_splat(float value) { return value - (lanes){0}; }

DEVICE lanes blend(lane_bits mask, lanes where_set, lanes elsewhere) {
  return (lanes)((mask & (lane_bits)where_set) | (~mask & (lane_bits)elsewhere));
}

DEVICE lanes lane_numbers(void) {
  lanes numbers;
  UNROLL
  for (int lane = 0; lane < LANES; lane++) {
    numbers[lane] = (float)lane;
  }
  return numbers;
}

DEVICE float lanes_get(lanes values, int lane) { return values[lane]; }

DEVICE lanes lanes_set(lanes values, int lane, float value) {
  return blend((lane_bits)(lane_numbers() == (float)lane), lanes_splat(value), values);
}

DEVICE lanes lanes_keep(lanes values, i64 count, float fill) {
  if (count >= LANES) {
    return values;
  }
  return blend((lane_bits)(lane_numbers() < (float)count), values, lanes_splat(fill));
}

DEVICE lanes lanes_abs(lanes values) { return (lanes)((lane_bits)values & 0x7fffffffU); }
DEVICE lanes lanes_max(lanes a, lanes b) { return blend((lane_bits)(b > a), b, a); }

DEVICE lanes lanes_either(bool takes_a, lanes a, lanes b) { return takes_a ? a : b; }
DEVICE lanes lanes_reciprocal(lanes values) { return 1.0f / values; }

// With AVX-512, a comparison's mask need not become a vector first.
DEVICE lanes lanes_if_below(lanes test, float limit, lanes below, lanes otherwise) {
#ifdef USE_AVX512
  __mmask16 mask = _mm512_cmp_ps_mask((__m512)test, (__m512)lanes_splat(limit), _CMP_LT_OQ);
  return (lanes)_mm512_mask_blend_ps(mask, (__m512)otherwise, (__m512)below);
#else
  return blend((lane_bits)(test < limit), below, otherwise);
#endif
}

DEVICE lanes lanes_if_negative(lanes test, lanes negative, lanes otherwise) {
  return lanes_if_below(test, 0.0f, negative, otherwise);
}

// False if any lane is NaN.
DEVICE bool lanes_all_below(lanes values, float limit) {
#ifdef USE_AVX512
  return _mm512_cmp_ps_mask((__m512)values, (__m512)lanes_splat(limit), _CMP_LT_OQ) == 0xffff;
#elif defined(USE_AVX2)
  return _mm256_movemask_ps((__m256)(values < limit)) == 0xff;
#else
  lane_bits below = (lane_bits)(values < limit);
  return (below[0] & below[1] & below[2] & below[3]) != 0;
#endif
}

DEVICE float lanes_sum(lanes values) {
#ifdef USE_AVX512
  return _mm512_reduce_add_ps((__m512)values);
#else
  float sum = 0.0f;
  for (int lane = 0; lane < LANES; lane++) {
    sum += values[lane];
  }
  return sum;
#endif
}

// Passes over NaN, as fmaxf does.
DEVICE float lanes_greatest(lanes values) {
  float greatest = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) {
    greatest = values[lane] > greatest ? values[lane] : greatest;
  }
  return greatest;
}

// Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.
#define INTEGER_SHIFTER 12582912.0f

DEVICE lanes power_of_shifted(lanes shifted) { return (lanes)(((lane_bits)shifted + 127U) << 23); }

// exp(x) for x <= 0. Below e^-64 it gives 0, since subnormal gradients would slow the products.
DEVICE lanes lanes_exp(lanes x) {
  lanes shifted = x * 1.44269504f + INTEGER_SHIFTER;
  lanes exponent = shifted - INTEGER_SHIFTER;
  lanes rest = x - exponent * 0.693145752f - exponent * 1.42860677e-6f; // ln 2, in two parts
  lanes series = rest * (1.0f / 5040) + 1.0f / 720;
  series = series * rest + 1.0f / 120;
  series = series * rest + 1.0f / 24;
  series = series * rest + 1.0f / 6;
  series = series * rest + 0.5f;
  series = series * rest + 1.0f;
  series = series * rest + 1.0f;
  return lanes_if_below(x, -64.0f, lanes_splat(0.0f), series * power_of_shifted(shifted));
}

// 2^x on [0, 1], as a minimax fit whose relative error is under 2e-8.
DEVICE lanes exp2_of_fraction(lanes x) {
  lanes series = x * 0.000216129949f + 0.00124678249f;
  series = series * x + 0.00967545342f;
  series = series * x + 0.0554852784f;
  series = series * x + 0.240229309f;
  series = series * x + 0.693147063f;
  return series * x + 1.0f;
}

// 2^x for x <= 0, with lanes_exp's floor. It takes fewer instructions.
DEVICE lanes lanes_exp2(lanes x) {
  const float lowest = -92.0f;
#ifdef USE_AVX512
  __mmask16 is_kept = _mm512_cmp_ps_mask((__m512)x, (__m512)lanes_splat(lowest), _CMP_NLT_UQ);
  lanes fraction = (lanes)_mm512_reduce_ps((__m512)x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return (lanes)_mm512_maskz_scalef_ps(is_kept, (__m512)exp2_of_fraction(fraction), (__m512)x);
#else
  lanes shifted = (x - 0.5f) + INTEGER_SHIFTER;
  lanes power = exp2_of_fraction(x - (shifted - INTEGER_SHIFTER)) * power_of_shifted(shifted);
  return lanes_if_below(x, lowest, lanes_splat(0.0f), power);
#endif
}

DEVICE lanes lanes_tanh(lanes x) {
  lanes size = lanes_abs(x);
  lanes decay = lanes_exp(size * -2.0f);
  lanes far = (1.0f - decay) / (1.0f + decay);
  // Near zero that difference cancels, and the Taylor series takes over.
  lanes square = x * x;
  lanes series = square * (-1382.0f / 155925) + 62.0f / 2835;
  series = series * square - 17.0f / 315;
  series = series * square + 2.0f / 15;
  series = series * square - 1.0f / 3;
  lanes near = series * square * size + size;
  lane_bits sign = (lane_bits)x & 0x80000000U;
  return (lanes)((lane_bits)blend((lane_bits)(size < 0.3f), near, far) | sign);
}

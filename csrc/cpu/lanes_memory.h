// Loads and stores `lanes` in any of the three float types. Lanes past a row's end load as zero.
#pragma once

#include "lanes.h"

enum { PREFETCH_COLUMNS = 512 };

#ifdef USE_AVX512
DEVICE lanes widen_f16(lane_halves halves) { return (lanes)_mm512_cvtph_ps((__m256i)halves); }

DEVICE lane_halves narrow_f16(lanes values) {
  return (lane_halves)_mm512_cvtps_ph((__m512)values, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(USE_AVX2)
DEVICE lanes widen_f16(lane_halves halves) { return (lanes)_mm256_cvtph_ps((__m128i)halves); }

DEVICE lane_halves narrow_f16(lanes values) {
  return (lane_halves)_mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT);
}
#else
DEVICE lanes widen_f16(lane_halves halves) {
  lane_bits bits = __builtin_convertvector(halves, lane_bits);
  lane_bits size = bits & 0x7fffU;
  lanes normal = (lanes)((size << 13) + (112U << 23));
  lanes subnormal = __builtin_convertvector(size, lanes) * 0x1p-24f;
  lanes special = (lanes)((size << 13) | 0x7f800000U);
  lanes value = blend((lane_bits)(size < 0x400U), subnormal, normal);
  value = blend((lane_bits)(size >= 0x7c00U), special, value);
  return (lanes)((lane_bits)value | ((bits & 0x8000U) << 16));
}

DEVICE lane_halves narrow_f16(lanes values) {
  lanes size = lanes_abs(values);
  lane_bits bits = (lane_bits)size;
  lane_bits normal = (bits - (112U << 23) + 0xfffU + ((bits >> 13) & 1U)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
  lane_bits subnormal = (lane_bits)(size + 0.5f) - float_bits(0.5f);
  lanes half = blend((lane_bits)(size < 0x1p-14f), (lanes)subnormal, (lanes)normal);
  half = blend((lane_bits)(size >= 65520.0f), lanes_splat(float_from_bits(0x7c00U)), half);
  half = blend((lane_bits)(bits > 0x7f800000U), lanes_splat(float_from_bits(0x7e00U)), half);
  return __builtin_convertvector((lane_bits)half | (((lane_bits)values >> 16) & 0x8000U),
                                 lane_halves);
}
#endif

// A bf16 is the top half of a float. gcc 12 would move these halves in pieces.
#ifdef USE_AVX512
DEVICE lane_bits to_top_halves(lane_halves halves) {
  lane_bits sources = __builtin_convertvector(lane_numbers(), lane_bits) << 16;
  return (lane_bits)_mm512_maskz_permutexvar_epi16(0xaaaaaaaaU, (__m512i)sources,
                                                   _mm512_castsi256_si512((__m256i)halves));
}

DEVICE lane_halves top_halves(lane_bits bits) {
  lane_bits sources = __builtin_convertvector(lane_numbers(), lane_bits) * 0x40004U + 0x30001U;
  return (lane_halves)_mm512_castsi512_si256(
      _mm512_permutexvar_epi16((__m512i)sources, (__m512i)bits));
}
#elif defined(USE_AVX2)
DEVICE lane_bits to_top_halves(lane_halves halves) {
  return (lane_bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16;
}

DEVICE lane_halves top_halves(lane_bits bits) {
  __m256i tops = (__m256i)(bits >> 16);
  return (lane_halves)_mm_packus_epi32(_mm256_castsi256_si128(tops),
                                       _mm256_extracti128_si256(tops, 1));
}
#else
DEVICE lane_bits to_top_halves(lane_halves halves) {
  return __builtin_convertvector(halves, lane_bits) << 16;
}

DEVICE lane_halves top_halves(lane_bits bits) {
  return __builtin_convertvector(bits >> 16, lane_halves);
}
#endif

// The top half of each lane is the nearest bf16, with ties to even. Rounding a NaN could turn it
// into infinity or zero.
DEVICE lane_bits rounded_for_bf16(lanes values) {
  lane_bits bits = (lane_bits)values;
  lane_bits nan = (lane_bits){0} + 0x7fc00000U;
#ifdef USE_AVX512
  __mmask16 is_odd = _mm512_test_epi32_mask((__m512i)bits, _mm512_set1_epi32(0x10000));
  __mmask16 is_number = _mm512_cmp_ps_mask((__m512)values, (__m512)values, _CMP_ORD_Q);
  __m512i half =
      _mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
  return (lane_bits)_mm512_mask_add_epi32((__m512i)nan, is_number, (__m512i)bits, half);
#else
  lane_bits rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
  return (lane_bits)blend((lane_bits)(values <= INFINITY), (lanes)rounded, (lanes)nan);
#endif
}

DEVICE lanes widen(lane_halves halves, int type) {
  return type == TYPE_F16 ? widen_f16(halves) : (lanes)to_top_halves(halves);
}

DEVICE lane_halves narrow(lanes values, int type) {
  return type == TYPE_F16 ? narrow_f16(values) : top_halves(rounded_for_bf16(values));
}

DEVICE lanes lanes_round(lanes values, int type) {
  if (type == TYPE_BF16) {
    return (lanes)(rounded_for_bf16(values) & 0xffff0000U);
  }
  return type == TYPE_F32 ? values : widen_f16(narrow_f16(values));
}

// A row's end takes a mask where there is one, since a call to memcpy spills a loop's registers.
#ifdef USE_AVX512
DEVICE lanes load_floats(const float *source, size_t count) {
  return (lanes)_mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), source);
}

DEVICE void store_floats(float *target, size_t count, lanes values) {
  _mm512_mask_storeu_ps(target, (__mmask16)((1U << count) - 1), (__m512)values);
}
#elif defined(USE_AVX2)
DEVICE __m256i first_lanes(size_t count) { return (__m256i)(lane_numbers() < (float)(int)count); }

DEVICE lanes load_floats(const float *source, size_t count) {
  return (lanes)(count == LANES ? _mm256_loadu_ps(source)
                                : _mm256_maskload_ps(source, first_lanes(count)));
}

DEVICE void store_floats(float *target, size_t count, lanes values) {
  if (count == LANES) {
    _mm256_storeu_ps(target, (__m256)values);
  } else {
    _mm256_maskstore_ps(target, first_lanes(count), (__m256)values);
  }
}
#else
DEVICE lanes load_floats(const float *source, size_t count) {
  lanes values = {0};
  memcpy(&values, source, count * 4);
  return values;
}

DEVICE void store_floats(float *target, size_t count, lanes values) {
  memcpy(target, &values, count * 4);
}
#endif

#ifdef USE_AVX512
DEVICE lane_halves load_halves(const uint16_t *source, size_t count) {
  return (lane_halves)_mm256_maskz_loadu_epi16((__mmask16)((1U << count) - 1), source);
}

DEVICE void store_halves(uint16_t *target, size_t count, lane_halves halves) {
  _mm256_mask_storeu_epi16(target, (__mmask16)((1U << count) - 1), (__m256i)halves);
}
#else
DEVICE lane_halves load_halves(const uint16_t *source, size_t count) {
  lane_halves halves = {0};
  memcpy(&halves, source, count * 2);
  return halves;
}

DEVICE void store_halves(uint16_t *target, size_t count, lane_halves halves) {
  memcpy(target, &halves, count * 2);
}
#endif

DEVICE lanes load_some(const Matrix *matrix, i64 offset, size_t count) {
  if (matrix->type == TYPE_F32) {
    return load_floats((const float *)matrix->data + offset, count);
  }
  return widen(load_halves((const uint16_t *)matrix->data + offset, count), matrix->type);
}

DEVICE void store_some(const Matrix *matrix, i64 offset, size_t count, lanes values) {
  if (matrix->type == TYPE_F32) {
    store_floats((float *)matrix->data + offset, count, values);
  } else {
    store_halves((uint16_t *)matrix->data + offset, count, narrow(values, matrix->type));
  }
}

// The full case is spelled out so that its copy has a constant size and becomes one instruction.
DEVICE lanes lanes_load(const Matrix *matrix, i64 row, i64 col) {
  i64 offset = row * matrix->stride + col;
  if (__builtin_expect(col + LANES <= matrix->cols, 1)) {
    return load_some(matrix, offset, LANES);
  }
  return load_some(matrix, offset, (size_t)(matrix->cols - col));
}

// A hint, which may point past the matrix.
DEVICE void lanes_prefetch(const Matrix *matrix, i64 row, i64 col) {
  i64 bytes = (row * matrix->stride + col) * (matrix->type == TYPE_F32 ? 4 : 2);
  __builtin_prefetch((const char *)matrix->data + bytes);
}

// A CPU's caches keep a row unasked, but its own prefetching stops at each page's end.
DEVICE lanes lanes_load_and_keep(const Matrix *matrix, i64 row, i64 col) {
  if (matrix->type == TYPE_F32 && col + PREFETCH_COLUMNS < matrix->cols) {
    __builtin_prefetch((const float *)matrix->data + row * matrix->stride + col + PREFETCH_COLUMNS);
  }
  return lanes_load(matrix, row, col);
}

DEVICE lanes lanes_load_again(const Matrix *matrix, i64 row, i64 col) {
  return lanes_load(matrix, row, col);
}

DEVICE void lanes_store(const Matrix *matrix, i64 row, i64 col, lanes values) {
  i64 offset = row * matrix->stride + col;
  if (__builtin_expect(col + LANES <= matrix->cols, 1)) {
    store_some(matrix, offset, LANES, values);
  } else {
    store_some(matrix, offset, (size_t)(matrix->cols - col), values);
  }
}

DEVICE float scalar_load(const Matrix *matrix, i64 row, i64 col) {
  i64 offset = row * matrix->stride + col;
  return matrix->type == TYPE_F32 ? ((const float *)matrix->data)[offset]
                                  : load_some(matrix, offset, 1)[0];
}

DEVICE void scalar_store(const Matrix *matrix, i64 row, i64 col, float value) {
  i64 offset = row * matrix->stride + col;
  if (matrix->type == TYPE_F32) {
    ((float *)matrix->data)[offset] = value;
  } else {
    store_some(matrix, offset, 1, lanes_splat(value));
  }
}

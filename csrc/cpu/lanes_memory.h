// Loads and stores `lanes` in any of the three float types. Lanes past a row's end load as zero.
#pragma once

#include "lanes.h"

#include "kernels/bfloat16.h"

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

DEVICE lanes widen(lane_halves halves, int type) {
  return type == TYPE_F16 ? widen_f16(halves)
                          : (lanes)(__builtin_convertvector(halves, lane_bits) << 16);
}

DEVICE lane_halves narrow(lanes values, int type) {
  if (type == TYPE_F16) {
    return narrow_f16(values);
  }
  lane_bits bits;
  for (int lane = 0; lane < LANES; lane++) {
    bits[lane] = float_to_bf16(values[lane]);
  }
  return __builtin_convertvector(bits, lane_halves);
}

DEVICE lanes lanes_round(lanes values, int type) {
  return type == TYPE_F32 ? values : widen(narrow(values, type), type);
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

DEVICE lanes load_some(const Matrix *matrix, i64 offset, size_t count) {
  if (matrix->type == TYPE_F32) {
    return load_floats((const float *)matrix->data + offset, count);
  }
  lane_halves halves = {0};
  memcpy(&halves, (const uint16_t *)matrix->data + offset, count * 2);
  return widen(halves, matrix->type);
}

DEVICE void store_some(const Matrix *matrix, i64 offset, size_t count, lanes values) {
  if (matrix->type == TYPE_F32) {
    store_floats((float *)matrix->data + offset, count, values);
  } else {
    lane_halves halves = narrow(values, matrix->type);
    memcpy((uint16_t *)matrix->data + offset, &halves, count * 2);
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

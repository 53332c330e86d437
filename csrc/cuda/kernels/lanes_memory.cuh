// Loads and stores `lanes` in any of the three float types, 16 bytes at a time where the address
// allows. Lanes past a row's end load as zero.
#pragma once

#include "lanes.cuh"
#include "team_size.h"

// bf16 is the top half of an fp32, so integer arithmetic converts it on any GPU.
DEVICE unsigned float_to_bf16(float value) {
  unsigned bits = float_bits(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) {
    return 0x7fc0U; // rounding could turn a NaN into infinity or zero
  }
  return (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16; // to nearest, ties to even
}

DEVICE float widen(unsigned short bits, int type) {
  if (type == TYPE_BF16) {
    return float_from_bits((unsigned)bits << 16);
  }
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short narrow(float value, int type) {
  if (type == TYPE_BF16) {
    return (unsigned short)float_to_bf16(value);
  }
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Eight 16-bit floats, two to a word. Each helper tests the type once, outside its loop.
template <int type> DEVICE lanes unpack_as(uint4 packed) {
  unsigned words[4] = {packed.x, packed.y, packed.z, packed.w};
  RETURN_EACH_LANE(widen((unsigned short)(words[i / 2] >> (i % 2 * 16)), type));
}

template <int type> DEVICE uint4 pack_as(lanes values) {
  unsigned words[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    words[i] = narrow(values.at[2 * i], type) | (unsigned)narrow(values.at[2 * i + 1], type) << 16;
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

DEVICE lanes unpack(uint4 packed, int type) {
  return type == TYPE_F16 ? unpack_as<TYPE_F16>(packed) : unpack_as<TYPE_BF16>(packed);
}

DEVICE uint4 pack(lanes values, int type) {
  return type == TYPE_F16 ? pack_as<TYPE_F16>(values) : pack_as<TYPE_BF16>(values);
}

DEVICE lanes lanes_round(lanes values, int type) {
  return type == TYPE_F32 ? values : unpack(pack(values, type), type);
}

DEVICE bool moves_whole(const void *address, i64 count) {
  return count >= LANES && ((u64)address & 15) == 0;
}

DEVICE lanes load_floats(const float *source, i64 count) {
  if (moves_whole(source, count)) {
    float4 low = ((const float4 *)source)[0];
    float4 high = ((const float4 *)source)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
  RETURN_EACH_LANE(i < count ? source[i] : 0.0f);
}

DEVICE uint4 load_halves(const unsigned short *source, i64 count) {
  if (moves_whole(source, count)) {
    return *(const uint4 *)source;
  }
  unsigned words[4] = {0, 0, 0, 0};
  UNROLL
  for (int i = 0; i < LANES; i++) {
    words[i / 2] |= i < count ? (unsigned)source[i] << (i % 2 * 16) : 0U;
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

DEVICE void store_floats(float *target, i64 count, lanes values) {
  if (moves_whole(target, count)) {
    ((float4 *)target)[0] = make_float4(values.at[0], values.at[1], values.at[2], values.at[3]);
    ((float4 *)target)[1] = make_float4(values.at[4], values.at[5], values.at[6], values.at[7]);
    return;
  }
  UNROLL
  for (int i = 0; i < LANES; i++) {
    if (i < count) {
      target[i] = values.at[i];
    }
  }
}

DEVICE void store_halves(unsigned short *target, i64 count, uint4 packed) {
  if (moves_whole(target, count)) {
    *(uint4 *)target = packed;
    return;
  }
  unsigned words[4] = {packed.x, packed.y, packed.z, packed.w};
  UNROLL
  for (int i = 0; i < LANES; i++) {
    if (i < count) {
      target[i] = (unsigned short)(words[i / 2] >> (i % 2 * 16));
    }
  }
}

DEVICE lanes lanes_load(const Matrix *matrix, i64 row, i64 col) {
  i64 offset = row * matrix->stride + col;
  if (matrix->type == TYPE_F32) {
    return load_floats((const float *)matrix->data + offset, matrix->cols - col);
  }
  return unpack(load_halves((const unsigned short *)matrix->data + offset, matrix->cols - col),
                matrix->type);
}

// A GPU hides the wait for memory behind other warps.
DEVICE void lanes_prefetch(const Matrix *, i64, i64) {}

// The start of a 16-bit row stays in shared memory for a second pass. A thread takes the same
// columns in both passes, so no barrier is needed.
DEVICE uint4 *kept_halves(i64 col) {
  __shared__ uint4 kept[KEPT_COLUMNS / LANES];
  return &kept[(int)col / LANES];
}

DEVICE lanes lanes_load_and_keep(const Matrix *matrix, i64 row, i64 col) {
  i64 offset = row * matrix->stride + col;
  if (matrix->type == TYPE_F32) {
    return load_floats((const float *)matrix->data + offset, matrix->cols - col);
  }
  uint4 packed = load_halves((const unsigned short *)matrix->data + offset, matrix->cols - col);
  if (col < KEPT_COLUMNS) {
    *kept_halves(col) = packed;
  }
  return unpack(packed, matrix->type);
}

// Only for what this thread has just read with lanes_load_and_keep.
DEVICE lanes lanes_load_again(const Matrix *matrix, i64 row, i64 col) {
  i64 offset = row * matrix->stride + col;
  if (matrix->type == TYPE_F32) {
    return load_floats((const float *)matrix->data + offset, matrix->cols - col);
  }
  const unsigned short *halves = (const unsigned short *)matrix->data + offset;
  return unpack(col < KEPT_COLUMNS ? *kept_halves(col) : load_halves(halves, matrix->cols - col),
                matrix->type);
}

DEVICE void lanes_store(const Matrix *matrix, i64 row, i64 col, lanes values) {
  i64 offset = row * matrix->stride + col;
  if (matrix->type == TYPE_F32) {
    store_floats((float *)matrix->data + offset, matrix->cols - col, values);
  } else {
    store_halves((unsigned short *)matrix->data + offset, matrix->cols - col,
                 pack(values, matrix->type));
  }
}

DEVICE float scalar_load(const Matrix *matrix, i64 row, i64 col) {
  i64 offset = row * matrix->stride + col;
  if (matrix->type == TYPE_F32) {
    return ((const float *)matrix->data)[offset];
  }
  return widen(((const unsigned short *)matrix->data)[offset], matrix->type);
}

DEVICE void scalar_store(const Matrix *matrix, i64 row, i64 col, float value) {
  i64 offset = row * matrix->stride + col;
  if (matrix->type == TYPE_F32) {
    ((float *)matrix->data)[offset] = value;
  } else {
    ((unsigned short *)matrix->data)[offset] = narrow(value, matrix->type);
  }
}

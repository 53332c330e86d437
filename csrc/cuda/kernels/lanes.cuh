// The kernels' `lanes` on a GPU: eight floats in registers, which is 16 bytes of fp16.
// NVRTC has no standard headers, so nothing here needs one.
#pragma once

#include "kernels/args.h"

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")

enum { LANES = 8 };
enum { HOLDS_ROWS = true }; // in registers, for a second pass

// Only unrolled loops index this. A run-time index would move it from registers to local memory.
struct lanes {
  float at[LANES];
};

#define RETURN_EACH_LANE(expression)                                                               \
  lanes result;                                                                                    \
  UNROLL for (int i = 0; i < LANES; i++) { result.at[i] = (expression); }                          \
  return result

DEVICE unsigned float_bits(float value) { return __float_as_uint(value); }
DEVICE float float_from_bits(unsigned bits) { return __uint_as_float(bits); }
DEVICE lanes lanes_splat(float value) { RETURN_EACH_LANE(value); }

#define DEFINE_OPERATOR(op)                                                                        \
  DEVICE lanes operator op(lanes a, lanes b) { RETURN_EACH_LANE(a.at[i] op b.at[i]); }             \
  DEVICE lanes operator op(lanes a, float b) { RETURN_EACH_LANE(a.at[i] op b); }                   \
  DEVICE lanes operator op(float a, lanes b) { RETURN_EACH_LANE(a op b.at[i]); }
DEFINE_OPERATOR(+)
DEFINE_OPERATOR(-)
DEFINE_OPERATOR(*)
DEFINE_OPERATOR(/)

// `lane` must be known at compile time.
DEVICE float lanes_get(lanes values, int lane) { return values.at[lane]; }

DEVICE lanes lanes_set(lanes values, int lane, float value) {
  RETURN_EACH_LANE(i == lane ? value : values.at[i]);
}

DEVICE lanes lanes_keep(lanes values, i64 count, float fill) {
  if (count >= LANES) {
    return values;
  }
  RETURN_EACH_LANE(i < (int)count ? values.at[i] : fill);
}

DEVICE lanes lanes_abs(lanes values) { RETURN_EACH_LANE(fabsf(values.at[i])); }
DEVICE lanes lanes_max(lanes a, lanes b) { RETURN_EACH_LANE(fmaxf(a.at[i], b.at[i])); }
DEVICE lanes lanes_tanh(lanes x) { RETURN_EACH_LANE(tanhf(x.at[i])); }

// One instruction. exp2f adds three more, only to keep results below 2^-126 from becoming zero.
DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

DEVICE lanes lanes_exp2(lanes x) { RETURN_EACH_LANE(power_of_two(x.at[i])); }
DEVICE lanes lanes_exp(lanes x) { return lanes_exp2(x * 1.44269504f); }

// One instruction, and within one unit in the last place. A division takes eight and a branch.
DEVICE float reciprocal(float value) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  return inverse;
}

DEVICE lanes lanes_reciprocal(lanes values) { RETURN_EACH_LANE(reciprocal(values.at[i])); }

// Lane by lane, since a choice between two addresses would move both values to local memory.
DEVICE lanes lanes_either(bool takes_a, lanes a, lanes b) {
  RETURN_EACH_LANE(takes_a ? a.at[i] : b.at[i]);
}

DEVICE lanes lanes_if_negative(lanes test, lanes negative, lanes otherwise) {
  RETURN_EACH_LANE(test.at[i] < 0.0f ? negative.at[i] : otherwise.at[i]);
}

// False if any lane is NaN.
DEVICE bool lanes_all_below(lanes values, float limit) {
  bool below = true;
  UNROLL
  for (int i = 0; i < LANES; i++) {
    below &= values.at[i] < limit;
  }
  return below;
}

DEVICE float lanes_sum(lanes values) {
  float sum = values.at[0];
  UNROLL
  for (int i = 1; i < LANES; i++) {
    sum += values.at[i];
  }
  return sum;
}

DEVICE float lanes_greatest(lanes values) {
  float greatest = values.at[0];
  UNROLL
  for (int i = 1; i < LANES; i++) {
    greatest = fmaxf(greatest, values.at[i]);
  }
  return greatest;
}

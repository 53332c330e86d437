// The kernels inside a layer do so little to each element that testing its type would take much of
// their time. So each is compiled once more for each type, for calls whose matrices all have that
// type.
#pragma once

#include "lanes.h"

// Whether the matrix has that type, or is absent. Writing it tells the compiler too.
DEVICE bool fix_type(Matrix *matrix, int type) {
  bool has_type = matrix->type == type || !matrix->data;
  matrix->type = type;
  return has_type;
}

DEVICE bool fix_norm(RmsNormArgs *args, int type) {
  return fix_type(&args->norm.input, type) && fix_type(&args->norm.weight, type) &&
         fix_type(&args->result, type);
}

DEVICE bool fix_norm_gradient(RmsNormBackwardArgs *args, int type) {
  return fix_type(&args->norm.input, type) && fix_type(&args->norm.weight, type) &&
         fix_type(&args->upstream, type) && fix_type(&args->grad_input, type);
}

DEVICE bool fix_gate(GateArgs *args, int type) {
  return fix_type(&args->gating.gate, type) && fix_type(&args->gating.up, type) &&
         fix_type(&args->result, type);
}

DEVICE bool fix_gate_gradient(GateBackwardArgs *args, int type) {
  return fix_type(&args->gating.gate, type) && fix_type(&args->gating.up, type) &&
         fix_type(&args->upstream, type) && fix_type(&args->grad_gate, type) &&
         fix_type(&args->grad_up, type);
}

DEVICE bool fix_rotation(RotateArgs *args, int type) {
  return fix_type(&args->input.first, type) && fix_type(&args->result.first, type) &&
         fix_type(&args->cos.first, type) && fix_type(&args->sin.first, type);
}

DEVICE bool fix_nothing(void *args, int type) {
  (void)args, (void)type;
  return false;
}

// It spoils the arguments when it gives false, so it is for a copy of them.
#define FIX_TYPES(args, type)                                                                      \
  _Generic((args),                                                                                 \
      RmsNormArgs *: fix_norm,                                                                     \
      RmsNormBackwardArgs *: fix_norm_gradient,                                                    \
      GateArgs *: fix_gate,                                                                        \
      GateBackwardArgs *: fix_gate_gradient,                                                       \
      RotateArgs *: fix_rotation,                                                                  \
      default: fix_nothing)(args, type)

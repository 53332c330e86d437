// Says whether a kernel's arguments are the usual ones: fp32, with no cap, smoothing or weights.
// Such a kernel is compiled once more under that test, which takes those branches out of its loops.
#pragma once

#include "lanes.h"

DEVICE bool is_common_tile(const Loss *loss, const Tile *tile) {
  return tile->logits.type == TYPE_F32 && tile->transform.softcap == 0.0f &&
         loss->smoothing == 0.0f && !loss->class_weight.data && !loss->pos_weight.data;
}

DEVICE bool is_common_fold(const FoldRowsArgs *args) {
  return is_common_tile(&args->loss, &args->tile);
}

DEVICE bool is_common_gradient(const GradientRowsArgs *args) {
  return is_common_tile(&args->loss, &args->tile) && args->gradient.type == TYPE_F32;
}

DEVICE bool is_common_projection(const Projection *projection) {
  return projection->compute_type == TYPE_F32 && projection->input.type == TYPE_F32 &&
         projection->weight.type == TYPE_F32;
}

DEVICE bool is_common_head(const HeadForwardArgs *args) {
  return is_common_projection(&args->projection);
}

DEVICE bool is_common_head_gradient(const HeadBackwardArgs *args) {
  return is_common_projection(&args->projection) && args->grad_logits.type == TYPE_F32 &&
         args->grad_input.type == TYPE_F32;
}

DEVICE bool is_common_rms_norm(const RmsNorm *norm) {
  return norm->input.type == TYPE_F32 && norm->weight.type == TYPE_F32 && norm->weight.data &&
         norm->round_to == TYPE_F32;
}

DEVICE bool is_common_norm(const RmsNormArgs *args) {
  return is_common_rms_norm(&args->norm) && args->result.type == TYPE_F32;
}

DEVICE bool is_common_norm_gradient(const RmsNormBackwardArgs *args) {
  return is_common_rms_norm(&args->norm) && args->upstream.type == TYPE_F32 &&
         args->grad_input.type == TYPE_F32 && args->weight_sums.type == TYPE_F32;
}

DEVICE bool is_common_gating(const Gating *gating) {
  return gating->gate.type == TYPE_F32 && gating->up.type == TYPE_F32;
}

DEVICE bool is_common_gate(const GateArgs *args) {
  return is_common_gating(&args->gating) && args->result.type == TYPE_F32;
}

DEVICE bool is_common_gate_gradient(const GateBackwardArgs *args) {
  return is_common_gating(&args->gating) && args->upstream.type == TYPE_F32 &&
         args->grad_gate.type == TYPE_F32 && args->grad_up.type == TYPE_F32;
}

DEVICE bool is_common_rotation(const RotateArgs *args) {
  return args->input.first.type == TYPE_F32 && args->result.first.type == TYPE_F32 &&
         args->cos.first.type == TYPE_F32 && args->sin.first.type == TYPE_F32;
}

DEVICE bool has_no_common_case(const void *args) {
  (void)args;
  return false;
}

#define IS_COMMON_CASE(args)                                                                       \
  _Generic((args),                                                                                 \
      const FoldRowsArgs *: is_common_fold,                                                        \
      const GradientRowsArgs *: is_common_gradient,                                                \
      const HeadForwardArgs *: is_common_head,                                                     \
      const HeadBackwardArgs *: is_common_head_gradient,                                           \
      const RmsNormArgs *: is_common_norm,                                                         \
      const RmsNormBackwardArgs *: is_common_norm_gradient,                                        \
      const GateArgs *: is_common_gate,                                                            \
      const GateBackwardArgs *: is_common_gate_gradient,                                           \
      const RotateArgs *: is_common_rotation,                                                      \
      default: has_no_common_case)(args)

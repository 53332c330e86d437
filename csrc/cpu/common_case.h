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
      default: has_no_common_case)(args)

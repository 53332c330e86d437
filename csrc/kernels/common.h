// Kernels are written once, in the part of C that is also C++, for every device.
//
// A kernel is a function of its arguments and an item, usually a row. A *team* of threads runs each
// item: a block on a GPU, one thread on a CPU. Each thread holds LANES floats in a `lanes` value.
// A device supplies the lanes_*, scalar_* and team_* functions before it includes a kernel.
// Every thread of a team must reach each team_* call.
#pragma once

#include "args.h"

#define LOWEST_FLOAT (-3.402823466e38f)
#define MINUS_INFINITY float_from_bits(0xff800000U)

// Long sums restart after this many steps, which keeps fp32 rounding from piling up.
enum { STEPS_PER_SUM = 256 };
enum { COLUMNS_AHEAD = 1024 };

DEVICE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
DEVICE i64 team_first_column(void) { return (i64)team_rank() * LANES; }
DEVICE i64 team_column_step(void) { return (i64)team_size() * LANES; }
DEVICE bool team_leader(void) { return team_rank() == 0; }
DEVICE bool lane_in_reach(i64 lane) { return lane >= 0 && lane < LANES; }

// Where this thread's last step over `cols` columns starts. It is negative if there is none.
DEVICE i64 team_last_column(i64 cols) {
  i64 col = (cols & -team_column_step()) + team_first_column(); // the step is a power of two
  return col < cols ? col : col - team_column_step();
}

// For a single pass, since a CPU's own prefetching stops at the end of each page.
DEVICE void prefetch_ahead(const Matrix *matrix, i64 row, i64 col) {
  lanes_prefetch(matrix, row, col + COLUMNS_AHEAD);
}

DEVICE float upstream_at(Upstream upstream, i64 row) {
  return upstream.values[row * upstream.stride];
}

// Loads an operand as the matrix product would see it.
DEVICE lanes load_rounded(const Matrix *matrix, i64 row, i64 col, int type) {
  lanes values = lanes_load(matrix, row, col);
  return matrix->type == type ? values : lanes_round(values, type);
}

DEVICE float scalar_round(float value, int type) {
  return lanes_get(lanes_round(lanes_splat(value), type), 0);
}

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)): accurate even where 1 + x rounds to 1.
DEVICE lanes log_one_plus(lanes x) {
  lanes ratio = x / (x + 2.0f);
  lanes square = ratio * ratio;
  lanes series = lanes_splat(0.0f);
  UNROLL
  for (int odd = 15; odd > 0; odd -= 2) {
    series = series * square + 2.0f / (float)odd;
  }
  return series * ratio;
}

DEVICE lanes apply_transform(Transform transform, lanes logits) {
  if (transform.softcap == 0.0f) {
    return logits * transform.scale;
  }
  return lanes_tanh(logits * (transform.scale / transform.softcap)) * transform.softcap;
}

// Chains a gradient through the cap. The scale is left to the caller's final factor.
DEVICE lanes through_cap(Transform transform, lanes gradient, lanes capped) {
  if (transform.softcap == 0.0f) {
    return gradient;
  }
  lanes ratio = capped * (1.0f / transform.softcap);
  return gradient * (1.0f - ratio * ratio);
}

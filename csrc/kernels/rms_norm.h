// RMSNorm and its gradients. Backward finds each row's scale again, in the pass that it needs
// anyway, so forward saves nothing. Memory is kept busy in both passes over a row: the first
// prefetches where the row will be written, and the second prefetches the next row.
#pragma once

#include "held_row.h"

DEVICE float inverse_rms(const RmsNorm *norm, lanes squares) {
  return 1.0f / sqrtf(team_sum(lanes_sum(squares)) / (float)norm->input.cols + norm->epsilon);
}

DEVICE lanes weighted(const RmsNorm *norm, lanes values, i64 col) {
  if (!norm->weight.data) {
    return values;
  }
  return values * (lanes_load(&norm->weight, 0, col) + norm->weight_offset);
}

DEVICE void rms_norm(const RmsNormArgs *args, i64 row) {
  const RmsNorm *norm = &args->norm;
  HeldRow inputs = nothing_held();
  lanes squares = lanes_splat(0.0f);
  for (i64 col = team_first_column(); col < norm->input.cols; col += team_column_step()) {
    lanes_prefetch(&args->result, row, col);
    lanes input = load_and_hold(&inputs, &norm->input, row, col);
    squares = squares + input * input;
  }
  float scale = inverse_rms(norm, squares);
  for (i64 col = team_first_column(); col < norm->input.cols; col += team_column_step()) {
    lanes_prefetch(&norm->input, row + 1, col);
    lanes normed = load_held(&inputs, &norm->input, row, col) * scale;
    if (norm->rounds) {
      normed = lanes_round(normed, norm->input.type);
    }
    lanes_store(&args->result, row, col, weighted(norm, normed, col));
  }
}

// An item is a run of rows. A thread adds up the weight's gradient over them, for its own columns.
DEVICE void rms_norm_backward(const RmsNormBackwardArgs *args, i64 item) {
  const RmsNorm *norm = &args->norm;
  i64 start = item * args->rows_per_item;
  i64 end = smaller(start + args->rows_per_item, norm->input.rows);
  HeldRow sums = nothing_held();
  for (i64 row = start; row < end; row++) {
    HeldRow inputs = nothing_held();
    HeldRow upstreams = nothing_held();
    lanes squares = lanes_splat(0.0f);
    lanes products = lanes_splat(0.0f);
    for (i64 col = team_first_column(); col < norm->input.cols; col += team_column_step()) {
      if (args->grad_input.data) {
        lanes_prefetch(&args->grad_input, row, col);
      }
      lanes input = load_and_hold(&inputs, &norm->input, row, col);
      lanes upstream = load_and_hold(&upstreams, &args->upstream, row, col);
      squares = squares + input * input;
      products = products + input * weighted(norm, upstream, col);
    }
    float scale = inverse_rms(norm, squares);
    float overlap = team_sum(lanes_sum(products)) * scale / (float)norm->input.cols;

    for (i64 col = team_first_column(); col < norm->input.cols; col += team_column_step()) {
      lanes_prefetch(&norm->input, row + 1, col);
      lanes_prefetch(&args->upstream, row + 1, col);
      lanes normed = load_held(&inputs, &norm->input, row, col) * scale;
      lanes upstream = load_held(&upstreams, &args->upstream, row, col);
      if (args->grad_input.data) {
        lanes gradient = (weighted(norm, upstream, col) - normed * overlap) * scale;
        lanes_store(&args->grad_input, row, col, gradient);
      }
      if (args->weight_sums.data) {
        Matrix shares = args->weight_sums;
        shares.type = TYPE_F32; // as it is already, but now the compiler knows
        lanes sum = row == start ? lanes_splat(0.0f) : load_held(&sums, &shares, item, col);
        sum = sum + upstream * normed;
        hold(&sums, col, sum);
        if (!is_held(col) || row == end - 1) {
          lanes_store(&shares, item, col, sum);
        }
      }
    }
  }
}

// An item is SUM_COLUMNS columns, and threads take rows of their own.
DEVICE void sum_rows(const SumRowsArgs *args, i64 item) {
  Matrix terms = args->terms;
  terms.type = TYPE_F32; // likewise
  i64 end = smaller((item + 1) * SUM_COLUMNS, terms.cols);
  for (i64 col = item * SUM_COLUMNS; col < end; col += LANES) {
    lanes sum = lanes_splat(0.0f);
    for (i64 row = team_rank(); row < terms.rows; row += team_size()) {
      sum = sum + lanes_load(&terms, row, col);
    }
    sum = team_sum_lanes(sum);
    if (team_leader()) {
      lanes_store(&args->total, 0, col, sum);
    }
  }
}

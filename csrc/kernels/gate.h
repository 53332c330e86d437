// activation(gate) * up, and its gradients. An item is GATE_SPAN columns of a row.
#pragma once

#include "common.h"

#define LOG2_E 1.44269504f

// Each activation is x times a distribution function of x.
typedef struct {
  lanes cumulative, density;
} Distribution;

// Both halves come from exp(-|x|), which cannot overflow, and neither tail cancels away.
DEVICE Distribution logistic(lanes x) {
  lanes decay = lanes_exp2(lanes_abs(x) * -LOG2_E);
  lanes upper = lanes_reciprocal(decay + 1.0f);
  lanes lower = decay * upper;
  Distribution at = {lanes_if_negative(x, lower, upper), lower * upper};
  return at;
}

// (1 + tanh(u)) / 2 is the logistic function of 2u.
DEVICE Distribution nearly_normal(lanes x) {
  const float linear = 1.59576912f; // 2 sqrt(2 / pi)
  const float cubic = linear * 0.044715f;
  lanes square = x * x;
  Distribution at = logistic(x * (square * cubic + linear));
  at.density = at.density * (square * (3.0f * cubic) + linear);
  return at;
}

// The tail is exp(-x^2 / 2) times a polynomial in 1 / (1 + 0.35 |x|). That is a minimax fit, whose
// relative error stays under 1.5e-7 (1 + x^2 / 2): what rounding x costs the exponential anyway.
DEVICE Distribution normal(lanes x) {
  lanes bell = lanes_exp2(x * x * (-0.5f * LOG2_E));
  lanes t = lanes_reciprocal(lanes_abs(x) * 0.35f + 1.0f);
  lanes series = t * 0.0458305857f - 0.189123279f;
  series = series * t + 0.218305665f;
  series = series * t + 0.00332666041f;
  series = series * t + 0.145424793f;
  series = series * t + 0.136427383f;
  series = series * t + 0.139808262f;
  lanes tail = series * t * bell;
  Distribution at = {lanes_if_negative(x, tail, 1.0f - tail), bell * 0.398942280f};
  return at;
}

DEVICE Distribution distribution_of(int activation, lanes x) {
  if (activation == ACTIVATION_SILU) {
    return logistic(x);
  }
  return activation == ACTIVATION_GELU ? normal(x) : nearly_normal(x);
}

typedef struct {
  i64 row, start, end;
} Span;

DEVICE Span span_of(const Matrix *matrix, i64 item) {
  i64 spans = (matrix->cols + GATE_SPAN - 1) / GATE_SPAN;
  i64 row = item / spans;
  i64 start = (item - row * spans) * GATE_SPAN;
  Span span = {row, start, smaller(start + GATE_SPAN, matrix->cols)};
  return span;
}

DEVICE void gate(const GateArgs *args, i64 item) {
  const Gating *gating = &args->gating;
  Span span = span_of(&gating->gate, item);
  for (i64 col = span.start + team_first_column(); col < span.end; col += team_column_step()) {
    prefetch_ahead(&gating->gate, span.row, col);
    prefetch_ahead(&gating->up, span.row, col);
    prefetch_ahead(&args->result, span.row, col);
    lanes x = lanes_load(&gating->gate, span.row, col);
    lanes up = lanes_load(&gating->up, span.row, col);
    lanes activated = x * distribution_of(gating->activation, x).cumulative;
    lanes_store(&args->result, span.row, col, activated * up);
  }
}

DEVICE void gate_backward(const GateBackwardArgs *args, i64 item) {
  const Gating *gating = &args->gating;
  Span span = span_of(&gating->gate, item);
  for (i64 col = span.start + team_first_column(); col < span.end; col += team_column_step()) {
    prefetch_ahead(&gating->gate, span.row, col);
    prefetch_ahead(&gating->up, span.row, col);
    prefetch_ahead(&args->upstream, span.row, col);
    lanes x = lanes_load(&gating->gate, span.row, col);
    lanes upstream = lanes_load(&args->upstream, span.row, col);
    Distribution at = distribution_of(gating->activation, x);
    if (args->grad_gate.data) {
      lanes up = lanes_load(&gating->up, span.row, col);
      lanes_store(&args->grad_gate, span.row, col,
                  upstream * up * (x * at.density + at.cumulative));
    }
    if (args->grad_up.data) {
      lanes_store(&args->grad_up, span.row, col, upstream * (x * at.cumulative));
    }
  }
}

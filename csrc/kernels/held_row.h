// A thread's first two steps over a row, kept in registers for a second pass over it. The rest of a
// longer row is read again.
#pragma once

#include "common.h"

typedef struct {
  lanes first, second;
} HeldRow;

DEVICE HeldRow nothing_held(void) {
  HeldRow held = {lanes_splat(0.0f), lanes_splat(0.0f)};
  return held;
}

DEVICE bool is_held(i64 col) { return HOLDS_ROWS && col < 2 * team_column_step(); }

DEVICE void hold(HeldRow *held, i64 col, lanes values) {
  if (is_held(col)) {
    bool is_first = col < team_column_step();
    held->first = lanes_either(is_first, values, held->first);
    held->second = lanes_either(is_first, held->second, values);
  }
}

DEVICE lanes load_and_hold(HeldRow *held, const Matrix *matrix, i64 row, i64 col) {
  lanes values = lanes_load(matrix, row, col);
  hold(held, col, values);
  return values;
}

DEVICE lanes load_held(const HeldRow *held, const Matrix *matrix, i64 row, i64 col) {
  if (is_held(col)) {
    return lanes_either(col < team_column_step(), held->first, held->second);
  }
  return lanes_load(matrix, row, col);
}

// The rotary embedding, which pairs each column of a head's first half with one of its second.
// An item is a token, with all its heads.
#pragma once

#include "common.h"

DEVICE Matrix moved_by(Matrix matrix, i64 elements) {
  matrix.data = (char *)matrix.data + elements * (matrix.type == TYPE_F32 ? 4 : 2);
  return matrix;
}

DEVICE Matrix matrix_of_token(const TokenMatrices *all, i64 sequence, i64 token) {
  return moved_by(all->first, sequence * all->sequence_stride + token * all->token_stride);
}

// The first 2 * half columns of a row, as two rows.
DEVICE Matrix halves_of(Matrix matrix, i64 row, i64 half) {
  matrix = moved_by(matrix, row * matrix.stride);
  matrix.cols = matrix.stride = half;
  return matrix;
}

DEVICE Matrix columns_from(Matrix matrix, i64 col) {
  matrix.cols -= col;
  return moved_by(matrix, col);
}

DEVICE void rotate(const RotateArgs *args, i64 item) {
  i64 sequence = item / args->length;
  i64 token = item - sequence * args->length;
  i64 half = args->cos.first.cols / 2;
  Matrix input = matrix_of_token(&args->input, sequence, token);
  Matrix result = matrix_of_token(&args->result, sequence, token);
  Matrix cosines = halves_of(matrix_of_token(&args->cos, sequence, token), 0, half);
  Matrix sines = halves_of(matrix_of_token(&args->sin, sequence, token), 0, half);
  Matrix passed = columns_from(input, 2 * half);
  Matrix copied = columns_from(result, 2 * half);
  // Transposing the rotation swaps the two sines and their signs.
  i64 low_sine = args->is_transposed ? 1 : 0;
  float sign = args->is_transposed ? -1.0f : 1.0f;

  int across = 1; // threads to a head, since half a head is too short for a whole team
  while (across < team_size() && (i64)across * LANES < half) {
    across *= 2;
  }
  i64 first_column = (i64)(team_rank() % across) * LANES;
  i64 column_step = (i64)across * LANES;
  for (i64 head = team_rank() / across; head < input.rows; head += team_size() / across) {
    Matrix source = halves_of(input, head, half);
    Matrix target = halves_of(result, head, half);
    for (i64 col = first_column; col < half; col += column_step) {
      prefetch_ahead(&source, 0, col);
      prefetch_ahead(&source, 1, col);
      prefetch_ahead(&target, 0, col);
      prefetch_ahead(&target, 1, col);
      lanes low = lanes_load(&source, 0, col);
      lanes high = lanes_load(&source, 1, col);
      lanes from_high = high * sign * lanes_load(&sines, low_sine, col);
      lanes from_low = low * sign * lanes_load(&sines, 1 - low_sine, col);
      lanes_store(&target, 0, col, low * lanes_load(&cosines, 0, col) - from_high);
      lanes_store(&target, 1, col, high * lanes_load(&cosines, 1, col) + from_low);
    }
    for (i64 col = first_column; col < passed.cols; col += column_step) {
      lanes_store(&copied, head, col, lanes_load(&passed, head, col));
    }
  }
}

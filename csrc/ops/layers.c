#include "layers.h"

#include "steps.h"

// An item's share of a weight's gradient is one more row to write and read, so it stands for
// several rows. It stands for no more than fp32 adds up well.
enum { FEWEST_ROWS_PER_SHARE = 8, MOST_ROWS_PER_SHARE = 256 };

// A GPU's team is the largest that takes at least two steps over `width`. This makes it the
// smallest that takes at most two over `cols`, which it then holds in registers.
static i64 width_to_hold(i64 cols) { return 2 * cols - 1; }

void run_rms_norm(Call *call, RmsNormArgs args) {
  Matrix input = args.norm.input;
  if (input.cols > 0) {
    launch(call, KERNEL_rms_norm, &args, input.rows, width_to_hold(input.cols));
  }
}

void run_rms_norm_backward(Call *call, RmsNormBackwardArgs args, Matrix grad_weight) {
  Matrix input = args.norm.input;
  if (input.cols == 0) {
    return;
  }
  args.rows_per_item = 1;
  if (grad_weight.data) {
    i64 even_share = divide_up(input.rows, call->backend->traits.busy_items);
    args.rows_per_item = min_i64(max_i64(even_share, FEWEST_ROWS_PER_SHARE), MOST_ROWS_PER_SHARE);
  }
  i64 items = divide_up(input.rows, args.rows_per_item);
  if (grad_weight.data) {
    args.weight_sums = allocate_aligned(call, items, input.cols, TYPE_F32);
  }
  // A CPU shares out items by their whole work, and a GPU sizes a team by one row.
  i64 width =
      call->backend->traits.arch ? width_to_hold(input.cols) : input.cols * args.rows_per_item;
  launch(call, KERNEL_rms_norm_backward, &args, items, width);
  if (grad_weight.data) {
    SumRowsArgs sum = {args.weight_sums, grad_weight};
    launch(call, KERNEL_sum_rows, &sum, divide_up(input.cols, SUM_COLUMNS), width_over_rows(items));
  }
}

// Dense matrices are taken as one row each, so that short or odd rows cost nothing.
static void join_dense_rows(Matrix *const *matrices, int count) {
  for (int index = 0; index < count; index++) {
    if (matrices[index]->stride != matrices[index]->cols) {
      return;
    }
  }
  for (int index = 0; index < count; index++) {
    Matrix *matrix = matrices[index];
    matrix->cols = matrix->stride = matrix->rows * matrix->cols;
    matrix->rows = 1;
  }
}

static void launch_over_spans(Call *call, Kernel kernel, const void *args, Matrix shape) {
  i64 items = shape.rows * divide_up(shape.cols, GATE_SPAN);
  launch(call, kernel, args, items, min_i64(shape.cols, GATE_SPAN));
}

void run_gate(Call *call, GateArgs args) {
  join_dense_rows((Matrix *[]){&args.gating.gate, &args.gating.up, &args.result}, 3);
  launch_over_spans(call, KERNEL_gate, &args, args.gating.gate);
}

void run_gate_backward(Call *call, GateBackwardArgs args) {
  join_dense_rows((Matrix *[]){&args.gating.gate, &args.gating.up, &args.upstream, &args.grad_gate,
                               &args.grad_up},
                  5);
  launch_over_spans(call, KERNEL_gate_backward, &args, args.gating.gate);
}

void run_rotation(Call *call, RotateArgs args) {
  i64 width = args.input.first.rows * args.input.first.cols;
  if (width > 0) {
    launch(call, KERNEL_rotate, &args, args.sequences * args.length, width);
  }
}

// What each kernel is given. The host and the GPU both compile this, so it includes nothing.
#pragma once

typedef long long i64;
typedef unsigned long long u64;

// Kernels compute on the first three. TYPE_BYTE is untyped storage.
enum { TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_I64, TYPE_BYTE };
enum { LOSS_CROSS_ENTROPY, LOSS_BINARY, LOSS_SQUARED };
enum { REDUCE_NONE, REDUCE_SUM, REDUCE_MEAN };

// Row-major. `stride` counts elements and may pass `cols`; 0 repeats one row.
// An optional matrix that is absent has no `data`.
typedef struct {
  void *data;
  i64 rows, cols, stride;
  int type;
} Matrix;

// logit -> softcap * tanh(scale * logit / softcap), or scale * logit when softcap is 0.
typedef struct {
  float scale, softcap;
} Transform;

typedef struct {
  Matrix input, weight, bias;
  int compute_type; // operands and logits are rounded to this
  Transform transform;
} Projection;

typedef struct {
  int kind, reduction;
  i64 rows, classes;
  const i64 *labels; // cross-entropy
  Matrix targets;    // the other kinds
  Matrix class_weight, pos_weight;
  i64 ignore_index;
  float smoothing, z_weight;
} Loss;

// What is known of a row after some of its classes.
// Cross-entropy keeps the label's logit out of `peak` and `sum`, so that a confident row's small
// loss and gradient do not cancel away. The other kinds keep their largest gradient and their loss.
typedef struct {
  float peak, sum;
  float label_logit;              // before the transform
  float weighted_logits, weights; // for label smoothing
} RowState;

typedef struct {
  i64 kept;
  i64 bad_row, bad_label; // the first label out of range; bad_row is -1 if there is none
  double kept_weight;
  float largest_weight;
} LabelSummary;

// fp16 gradient tiles are scaled so that their largest entry is at most this.
#define FP16_PEAK 32768.0f

// A factor that only the device knows. cuBLAS then wants its other factor, 0 or 1, there too.
typedef struct {
  float factor, zero, one;
} ProductScale;

// A block of logits. Its row r is row `first_row + r` of the kept rows.
typedef struct {
  Matrix logits;
  i64 first_row, first_class;
  const i64 *kept; // kept row -> input row; null when they are the same
  Transform transform;
} Tile;

// Per-row factors, or one for all rows when `stride` is 0.
typedef struct {
  const float *values;
  i64 stride;
} Upstream;

enum { CONVERT_SPAN = 8192 }; // columns to an item

// target = round(transform(source) * *multiplier)
typedef struct {
  Matrix source, target;   // no source: `fill`
  const i64 *source_rows;  // optional gather; -1 gives `fill`
  const float *multiplier; // optional
  Transform transform;
  int round_to;
  float fill;
} ConvertArgs;

typedef struct {
  Loss loss;
  LabelSummary *summary;
  i64 *kept, *position; // kept row -> input row, and back (-1 when ignored)
} SelectRowsArgs;

enum { LEAVE_LOGITS, LEAVE_SOFTMAX, LEAVE_GRADIENT };

typedef struct {
  Loss loss;
  Tile tile;
  RowState *states;
  int leave;       // what the tile holds afterwards
  float gain;      // multiplies what is left
  Matrix gathered; // LEAVE_SOFTMAX: softmax x weight so far, rescaled as the peak rises
} FoldRowsArgs;

typedef struct {
  Loss loss;
  Tile tile;
  const RowState *states;
  Upstream upstream;
  float factor;
  const float *gain; // optional
  Matrix gradient;   // of the tile's shape; it may be the tile's own logits
} GradientRowsArgs;

typedef struct {
  Loss loss;
  Transform transform;
  const RowState *states;
  double divisor;
  float *result; // one value, or one a row
} FinishLossArgs;

typedef struct {
  Loss loss;
  Transform transform;
  const RowState *states;
  Upstream upstream;
  float factor;
  float *gain;
  ProductScale *ungain; // *gain * ungain->factor = factor
} GradientGainArgs;

typedef struct {
  Projection projection;
  Loss loss;
  const RowState *states;
  const i64 *position;
  Matrix gathered, grad_input;
  Upstream upstream;
  float factor, gain;
} FrozenGradientArgs;

typedef struct {
  Tile tile;
  int round_to;
  i64 k;
  float *values; // rows x k, best first
  i64 *indices;
} TopKArgs;

typedef struct {
  Projection projection;
  Loss loss;
  Matrix grad_logits; // fp32, before the upstream gradient and the mean
  RowState *states;
  LabelSummary *summary;
  unsigned *arrivals; // zero at launch
  float *result;
} HeadForwardArgs;

// An item of a small head's weight gradient covers this many classes and columns.
enum { HEAD_CLASSES = 4, HEAD_COLUMNS = 16 };

typedef struct {
  Projection projection;
  Loss loss;
  Matrix grad_logits, grad_input, grad_weight, grad_bias;
  Upstream upstream;
  float factor;
  i64 input_items; // the items before this one make grad_input
} HeadBackwardArgs;

enum { PAGE_SPAN = 4096 }; // elements to an item

// Factors that a paged gradient has yet to be multiplied by, in order.
typedef struct {
  const float *values;
  i64 count;
} Factors;

// target = source * factors + addend, each of one row
typedef struct {
  Matrix source, addend, target; // the addend is optional
  Factors factors;
  double *squares; // optional: each item's sum of the target's squares
} PageArgs;

typedef struct {
  const double *squares;
  i64 count;
  Factors factors;
  float *result; // the norm, and then 1 if any value is not finite
} PageNormArgs;

// What is known of a row's distribution after some of its classes, with u for a logit after the
// transform and p for its softmax. ops/tokens.py reads these fields by their places.
typedef struct {
  float log_sum_exp, entropy, total; // `total` is the sum of u
  float divergence;                  // from the other head, or from the mixture of the two
  float log_collision;               // the log of the sum of p^2
  int best;                          // the first class that reaches `peak`
  float peak, sum, squares;          // sums of exp(u - peak), and of its square
  float centered;                    // the sum of exp(u - peak) * (u - peak)
  float share;                       // the sum of p times the other head's part of the mixture
  float seen_peak, seen_log_sum;     // what `divergence` was normalized by
} TokenState;

// Single logits, each as row * classes + class.
typedef struct {
  const i64 *keys;
  i64 count, classes;
} Picks;

// The gradients of a row's first four fields, any of which may be null, and of single logits.
typedef struct {
  const float *log_sum_exp, *entropy, *total, *divergence;
  Picks picks; // in ascending order
  const float *of_picks;
} TokenUpstream;

// The logs of two heads' weights in a mixture, which add up to one.
typedef struct {
  int is_present;
  float log_weights[2];
} Mixture;

typedef struct {
  Tile tile;
  TokenState *states;
  Matrix gathered; // optional: softmax x weight so far. The tile is then left as a softmax.
  float gain;      // multiplies that softmax
} FoldTokensArgs;

typedef struct {
  Tile tiles[2];
  TokenState *states[2];
  Mixture mixture;
} FoldPairArgs;

typedef struct {
  Tile tile;
  const TokenState *states;
  TokenUpstream upstream;
  const float *gain; // without it, the transform's scale multiplies the gradient
} TokenGradientArgs;

typedef struct {
  TokenGradientArgs heads[2];
  int is_wanted[2];
  Mixture mixture;
} PairGradientArgs;

typedef struct {
  const TokenState *states;
  TokenUpstream upstream;
  const float *other_divergence; // optional: the gradient of the other head's
  i64 rows;
  float scale;
  float *gain, *ungain; // *gain * *ungain = scale
} TokenGainArgs;

typedef struct {
  Projection projection;
  const TokenState *states;
  Picks picks;
  int normalizes; // gives log-probabilities instead of logits
  float *result;
} PickTokensArgs;

typedef struct {
  Projection projection;
  const TokenState *states;
  TokenUpstream upstream;
  Matrix gathered, grad_input;
  float gain;
} GatheredGradientArgs;

// normed * (weight_offset + weight), where normed = input / sqrt(mean(input^2) + epsilon)
typedef struct {
  Matrix input, weight; // the weight is optional
  float epsilon, weight_offset;
  int rounds; // `normed` is rounded to the input's type before it meets the weight
} RmsNorm;

typedef struct {
  RmsNorm norm;
  Matrix result;
} RmsNormArgs;

typedef struct {
  RmsNorm norm;
  Matrix upstream;
  Matrix grad_input;  // optional
  Matrix weight_sums; // optional, in fp32: each item's share of the weight's gradient
  i64 rows_per_item;
} RmsNormBackwardArgs;

enum { SUM_COLUMNS = 16 }; // to an item

typedef struct {
  Matrix terms, total;
} SumRowsArgs;

enum { ACTIVATION_SILU, ACTIVATION_GELU, ACTIVATION_GELU_TANH };
enum { GATE_SPAN = 4096 }; // columns to an item

// activation(gate) * up
typedef struct {
  Matrix gate, up;
  int activation;
} Gating;

typedef struct {
  Gating gating;
  Matrix result;
} GateArgs;

typedef struct {
  Gating gating;
  Matrix upstream;
  Matrix grad_gate, grad_up; // each is optional
} GateBackwardArgs;

// A matrix for each token of each sequence. A stride of 0 repeats it.
typedef struct {
  Matrix first;
  i64 sequence_stride, token_stride;
} TokenMatrices;

// A token's rows are its heads. Their first cos.cols columns turn, and the rest are copied.
typedef struct {
  TokenMatrices input, result;
  TokenMatrices cos, sin; // of one row
  i64 sequences, length;
  int is_transposed; // which turns a gradient back
} RotateArgs;

// X(function, its arguments, the file that holds it)
#define FOR_EACH_KERNEL(X)                                                                         \
  X(convert, ConvertArgs, convert)                                                                 \
  X(select_rows, SelectRowsArgs, labels)                                                           \
  X(fold_rows, FoldRowsArgs, loss_tiles)                                                           \
  X(gradient_rows, GradientRowsArgs, loss_gradient)                                                \
  X(fold_elementwise_rows, FoldRowsArgs, elementwise_tiles)                                        \
  X(elementwise_gradient_rows, GradientRowsArgs, elementwise_tiles)                                \
  X(finish_loss, FinishLossArgs, loss_totals)                                                      \
  X(gradient_gain, GradientGainArgs, loss_totals)                                                  \
  X(frozen_gradient, FrozenGradientArgs, loss_totals)                                              \
  X(fold_tokens, FoldTokensArgs, token_tiles)                                                      \
  X(token_gradient, TokenGradientArgs, token_tiles)                                                \
  X(fold_pair, FoldPairArgs, pair_tiles)                                                           \
  X(pair_gradient, PairGradientArgs, pair_tiles)                                                   \
  X(pick_tokens, PickTokensArgs, token_totals)                                                     \
  X(token_gain, TokenGainArgs, token_totals)                                                       \
  X(gathered_gradient, GatheredGradientArgs, token_totals)                                         \
  X(top_k, TopKArgs, top_k)                                                                        \
  X(head_forward, HeadForwardArgs, head_forward)                                                   \
  X(elementwise_head_forward, HeadForwardArgs, elementwise_head)                                   \
  X(head_backward, HeadBackwardArgs, head_backward)                                                \
  X(page, PageArgs, paging)                                                                        \
  X(page_norm, PageNormArgs, paging)                                                               \
  X(rms_norm, RmsNormArgs, rms_norm)                                                               \
  X(rms_norm_backward, RmsNormBackwardArgs, rms_norm_backward)                                     \
  X(sum_rows, SumRowsArgs, rms_norm)                                                               \
  X(gate, GateArgs, gate)                                                                          \
  X(gate_backward, GateBackwardArgs, gate)                                                         \
  X(rotate, RotateArgs, rotary)

#include "traffic.h"

#include <algorithm>

#include "cuda/kernels/team_size.h"
#include "kernels/args.h"

namespace {

i64 bytes_of(Matrix matrix, i64 rows, i64 cols) {
  return matrix.data ? rows * cols * (matrix.type == TYPE_F32 ? 4 : 2) : 0;
}

i64 bytes_of(Matrix matrix) { return bytes_of(matrix, matrix.rows, matrix.cols); }

i64 target_bytes(const Loss &loss, Matrix logits) {
  return bytes_of(loss.targets, logits.rows, logits.cols);
}

Traffic count(const ConvertArgs &args) {
  // A gather reads as many rows as the shorter side has, and a broadcast reads one.
  i64 rows = args.source.stride == 0 ? 1 : std::min(args.source.rows, args.target.rows);
  return {bytes_of(args.source, rows, args.target.cols) + bytes_of(args.target), 0};
}

Traffic count(const FoldRowsArgs &args) {
  i64 logits = bytes_of(args.tile.logits);
  i64 read = logits + target_bytes(args.loss, args.tile.logits);
  Matrix tile = args.tile.logits;
  bool keeps = tile.type != TYPE_F32;
  i64 kept = keeps ? bytes_of(tile, tile.rows, std::min<i64>(tile.cols, KEPT_COLUMNS)) : 0;
  i64 reread = args.loss.kind == LOSS_CROSS_ENTROPY ? logits - kept : 0;
  return args.leave == LEAVE_LOGITS ? Traffic{read, 0} : Traffic{read + logits, reread};
}

Traffic count(const GradientRowsArgs &args) {
  return {2 * bytes_of(args.tile.logits) + target_bytes(args.loss, args.tile.logits), 0};
}

Traffic count(const FrozenGradientArgs &args) {
  Matrix kept = args.gathered;
  i64 label_weights = bytes_of(args.projection.weight, kept.rows, kept.cols);
  return {bytes_of(kept) + label_weights + bytes_of(args.grad_input), 0};
}

Traffic count(const TopKArgs &args) {
  i64 logits = bytes_of(args.tile.logits);
  return {logits, (args.k - 1) * logits}; // at worst
}

i64 head_bytes(const Projection &projection, Matrix grad_logits) {
  return bytes_of(projection.input) + bytes_of(projection.weight) + bytes_of(grad_logits);
}

Traffic count(const HeadForwardArgs &args) {
  return {head_bytes(args.projection, args.grad_logits), 0};
}

Traffic count(const HeadBackwardArgs &args) {
  i64 gradients = bytes_of(args.grad_input) + bytes_of(args.grad_weight) + bytes_of(args.grad_bias);
  return {head_bytes(args.projection, args.grad_logits) + gradients, 0};
}

Traffic count(const PageArgs &args) {
  return {bytes_of(args.source) + bytes_of(args.addend) + bytes_of(args.target), 0};
}

Traffic count(const FoldTokensArgs &args) {
  i64 logits = bytes_of(args.tile.logits);
  if (!args.gathered.data) {
    return {logits, 0};
  }
  return {2 * logits + 2 * bytes_of(args.gathered), logits};
}

Traffic count(const FoldPairArgs &args) {
  i64 logits = bytes_of(args.tiles[0].logits) + bytes_of(args.tiles[1].logits);
  return {logits, 0};
}

Traffic count(const TokenGradientArgs &args) { return {2 * bytes_of(args.tile.logits), 0}; }

Traffic count(const PairGradientArgs &args) {
  i64 bytes = 0;
  for (int side = 0; side < 2; side++) {
    bytes += (args.is_wanted[side] ? 2 : 1) * bytes_of(args.heads[side].tile.logits);
  }
  return {bytes, 0};
}

i64 picked_bytes(Matrix rows, const Picks &picks) { return bytes_of(rows, picks.count, rows.cols); }

Traffic count(const PickTokensArgs &args) {
  const Projection &head = args.projection;
  return {picked_bytes(head.input, args.picks) + picked_bytes(head.weight, args.picks), 0};
}

Traffic count(const GatheredGradientArgs &args) {
  i64 weights = picked_bytes(args.projection.weight, args.upstream.picks);
  return {bytes_of(args.gathered) + weights + bytes_of(args.grad_input), 0};
}

// A block holds this much of a row in registers between its two passes.
i64 unheld_bytes(Matrix rows) {
  return bytes_of(rows, rows.rows, std::max<i64>(rows.cols - MAX_TEAM_THREADS * 16, 0));
}

Traffic count(const RmsNormArgs &args) {
  Matrix input = args.norm.input;
  return {bytes_of(input) + bytes_of(args.norm.weight) + bytes_of(args.result),
          unheld_bytes(input)};
}

Traffic count(const RmsNormBackwardArgs &args) {
  Matrix input = args.norm.input;
  i64 read = bytes_of(input) + bytes_of(args.norm.weight) + bytes_of(args.upstream);
  return {read + bytes_of(args.grad_input) + bytes_of(args.weight_sums),
          unheld_bytes(input) + unheld_bytes(args.upstream)};
}

Traffic count(const SumRowsArgs &args) { return {bytes_of(args.terms) + bytes_of(args.total), 0}; }

Traffic count(const GateArgs &args) {
  return {bytes_of(args.gating.gate) + bytes_of(args.gating.up) + bytes_of(args.result), 0};
}

Traffic count(const GateBackwardArgs &args) {
  i64 read = bytes_of(args.gating.gate) + bytes_of(args.gating.up) + bytes_of(args.upstream);
  return {read + bytes_of(args.grad_gate) + bytes_of(args.grad_up), 0};
}

Traffic count(const RotateArgs &args) {
  auto bytes = [&](TokenMatrices of) {
    return bytes_of(of.first) * args.length * (of.sequence_stride ? args.sequences : 1);
  };
  return {bytes(args.input) + bytes(args.cos) + bytes(args.sin) + bytes(args.result), 0};
}

Traffic count(const TokenGainArgs &) { return {}; }
Traffic count(const PageNormArgs &) { return {}; }
Traffic count(const SelectRowsArgs &) { return {}; }
Traffic count(const FinishLossArgs &) { return {}; }
Traffic count(const GradientGainArgs &) { return {}; }

} // namespace

Traffic traffic_of(const std::string &kernel, const void *args) {
#define COUNT_IF_NAMED(name, Args, file)                                                           \
  if (kernel == #name "_kernel") {                                                                 \
    return count(*static_cast<const Args *>(args));                                                \
  }
  FOR_EACH_KERNEL(COUNT_IF_NAMED)
#undef COUNT_IF_NAMED
  return {};
}

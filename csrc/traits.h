// What plans need to know of each kind of device.
#pragma once

#include "kernels/args.h"

typedef struct {
  int arch;              // a GPU's compute capability times ten, or 0
  i64 tile_bytes;        // larger tiles of logits are no faster
  i64 busy_items;        // so many items keep the whole device at work
  i64 min_chunk_rows[3]; // by operand type: with fewer, a product waits for the weight to be read
  int operand_type[3];   // what gemm takes for each compute type
} Traits;

static inline Traits cpu_traits(void) {
  // Widening a tile is far faster than a 16-bit product on most processors.
  return (Traits){.tile_bytes = 16 << 20,
                  .busy_items = 64,
                  .min_chunk_rows = {128, 128, 128},
                  .operand_type = {TYPE_F32, TYPE_F32, TYPE_F32}};
}

static inline Traits gpu_traits(int arch) {
  return (Traits){.arch = arch,
                  .tile_bytes = 32 << 20,
                  .busy_items = 512,
                  .min_chunk_rows = {128, 400, 400},
                  .operand_type = {TYPE_F32, TYPE_F16, arch >= 80 ? TYPE_BF16 : TYPE_F32}};
}

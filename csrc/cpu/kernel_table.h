// Compiles every kernel for the including file's instruction set, as the table KERNEL_TABLE.
#pragma once

#include "backend.h"
#include "common_case.h"
#include "lanes_memory.h"
#include "one_type.h"
#include "team.h"

#include "kernels/convert.h"
#include "kernels/gate.h"
#include "kernels/head_backward.h"
#include "kernels/head_forward.h"
#include "kernels/labels.h"
#include "kernels/loss_tiles.h"
#include "kernels/loss_totals.h"
#include "kernels/paging.h"
#include "kernels/pair_tiles.h"
#include "kernels/rms_norm.h"
#include "kernels/rotary.h"
#include "kernels/token_tiles.h"
#include "kernels/token_totals.h"
#include "kernels/top_k.h"

_Static_assert(HEAD_COLUMNS % LANES == 0 && SUM_COLUMNS % LANES == 0,
               "a wider store would reach another thread's columns");

// Copies of the same source would give a sanitiser nothing new, and take it long to compile.
#ifdef __SANITIZE_ADDRESS__
#define RUN_IF_ALL(type, name, Args)
#else
#define RUN_IF_ALL(type, name, Args)                                                               \
  for (Args typed = args; first < end && FIX_TYPES(&typed, type); first++) {                       \
    name(&typed, first);                                                                           \
  }
#endif

// The private copy lets the compiler see that no store changes the arguments.
#define DEFINE_RANGE(name, Args, file)                                                             \
  static void name##_range(const void *shared, i64 first, i64 end) {                               \
    const Args args = *(const Args *)shared;                                                       \
    for (; IS_COMMON_CASE(&args) && first < end; first++) {                                        \
      name(&args, first);                                                                          \
    }                                                                                              \
    RUN_IF_ALL(TYPE_F32, name, Args)                                                               \
    RUN_IF_ALL(TYPE_BF16, name, Args)                                                              \
    RUN_IF_ALL(TYPE_F16, name, Args)                                                               \
    for (i64 item = first; item < end; item++) {                                                   \
      name(&args, item);                                                                           \
    }                                                                                              \
  }
FOR_EACH_KERNEL(DEFINE_RANGE)

#define LIST_RANGE(name, Args, file) name##_range,
const RangeFunction KERNEL_TABLE[KERNEL_COUNT] = {FOR_EACH_KERNEL(LIST_RANGE)};

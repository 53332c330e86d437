#include "kernel.cuh"

#include "kernels/rms_norm.h"

DEFINE_KERNEL(rms_norm, RmsNormArgs)
DEFINE_KERNEL(sum_rows, SumRowsArgs)

#include "kernel.cuh"

#include "kernels/rms_norm.h"

DEFINE_KERNEL(rms_norm_backward, RmsNormBackwardArgs)

#include "kernel.cuh"

#include "kernels/rotary.h"

DEFINE_KERNEL(rotate, RotateArgs)

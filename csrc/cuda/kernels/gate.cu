#include "kernel.cuh"

#include "kernels/gate.h"

DEFINE_KERNEL(gate, GateArgs)
DEFINE_KERNEL(gate_backward, GateBackwardArgs)

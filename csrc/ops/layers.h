// The operations inside a layer. Their matrices have been checked against each other.
#pragma once

#include "backend.h"

void run_rms_norm(Call *call, RmsNormArgs args);
// Fills in how the rows are shared out. `grad_weight` is optional.
void run_rms_norm_backward(Call *call, RmsNormBackwardArgs args, Matrix grad_weight);

void run_gate(Call *call, GateArgs args);
void run_gate_backward(Call *call, GateBackwardArgs args);

void run_rotation(Call *call, RotateArgs args);

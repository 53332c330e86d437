// The operations inside a layer, as Python calls them.
#pragma once

#include "cpython.h"

extern PyMethodDef layer_functions[];

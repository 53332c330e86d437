// Keeps torch's warnings of failed GPU allocations off standard error, and nothing else.
#pragma once

#include "cpython.h"

extern PyMethodDef allocator_log_functions[];

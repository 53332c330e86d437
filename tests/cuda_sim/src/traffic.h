// The device memory that a launch moves, worked out from its arguments.
#pragma once

#include <string>

// Lists of rows, labels and row states are left out: they are tens of bytes a row.
struct Traffic {
  long long bytes;  // each operand read once, each result written once
  long long reread; // a second pass over the same rows, which a cache may serve
};

Traffic traffic_of(const std::string &kernel, const void *args);

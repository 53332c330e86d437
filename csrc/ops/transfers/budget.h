// Finds room for columns: in memory while the budget lasts, then on disk.
#pragma once

#include "column.h"

typedef struct {
  i64 memory_left, disk_left;
  char *spill_directory; // null if there is none
} Budget;

// Makes room for the staged `batch`. If `expected_rows` is positive the column should end with that
// many, so a result that cannot fit is refused at its first batch.
void make_room(Call *call, Budget *budget, Column *column, const Batch *batch, i64 expected_rows);

#include "budget.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

typedef struct {
  char text[32];
} SizeText;

static SizeText size_text(i64 bytes) {
  static const char *const units[] = {"KiB", "MiB", "GiB", "TiB"};
  double value = (double)bytes / 1024;
  int unit = 0;
  for (; value >= 1024 && unit < 3; unit++) {
    value /= 1024;
  }
  SizeText size;
  (void)snprintf(size.text, sizeof size.text, "%.1f %s", value, units[unit]);
  return size;
}

static void refuse(Call *call, const Budget *budget, i64 bytes, int code) {
  char reason[600] = "no folder on a disk was found for them";
  const char *directory = budget->spill_directory;
  if (directory && code == ENOSPC && bytes > budget->disk_left &&
      budget->disk_left < free_disk_bytes(directory)) {
    (void)snprintf(reason, sizeof reason, "only %s more of %.500s is used unasked",
                   size_text(max_i64(budget->disk_left, 0)).text, directory);
  } else if (directory && code == ENOSPC) {
    (void)snprintf(reason, sizeof reason, "%.500s has only %s free", directory,
                   size_text(max_i64(free_disk_bytes(directory), 0)).text);
  } else if (directory) {
    (void)snprintf(reason, sizeof reason, "%.500s cannot hold them (%s)", directory,
                   strerror(code));
  }
  call->error.system_code = code;
  fail(call, ERROR_DISK,
       "the predictions need %s, more than the host memory left for them (%s), and %s. Keep less "
       "with LeanConfig(predictions=\"argmax\") or \"topk\", preprocess_logits_for_metrics or "
       "ignore_keys; predict in parts; or set LeanConfig(spill_dir=...) to a larger disk",
       size_text(bytes).text, size_text(max_i64(budget->memory_left, 0)).text, reason);
}

static bool grow_in_memory(Budget *budget, Store *store, i64 bytes) {
  i64 before = store->capacity;
  if (store->on_disk || bytes - before > budget->memory_left || store_grow(store, bytes) != 0) {
    return false;
  }
  budget->memory_left -= store->capacity - before;
  return true;
}

static int grow_on_disk(Budget *budget, Store *store, i64 bytes) {
  if (!budget->spill_directory) {
    return ENOSPC;
  }
  // Asking first avoids filling the disk, even for a moment, under other programs.
  i64 free_bytes = free_disk_bytes(budget->spill_directory);
  i64 before = store->capacity, on_disk = store->on_disk ? before : 0;
  if ((free_bytes >= 0 && bytes - on_disk > free_bytes) || bytes - on_disk > budget->disk_left) {
    return ENOSPC;
  }
  int code = store->on_disk
                 ? store_grow(store, bytes)
                 : store_move_to_disk(store, budget->spill_directory, max_i64(bytes, before));
  if (code == 0) {
    budget->memory_left += before - on_disk;
    budget->disk_left -= store->capacity - on_disk;
  }
  return code;
}

void make_room(Call *call, Budget *budget, Column *column, const Batch *batch, i64 expected_rows) {
  Store *store = &column->store;
  i64 needed = column_bytes(column, batch);
  if (column->joins && expected_rows > batch->joined.dims[0]) {
    Shape whole = batch->joined;
    whole.dims[0] = expected_rows;
    needed = max_i64(needed, shape_bytes(column, whole));
  }
  if (store->data && needed <= store->capacity) {
    return;
  }
  // Growing ahead keeps the number of moves logarithmic when the size is not known.
  i64 ample = max_i64(needed, store->capacity + store->capacity / 4);
  if (grow_in_memory(budget, store, ample) || grow_in_memory(budget, store, needed)) {
    return;
  }
  int code = grow_on_disk(budget, store, ample);
  if (code != 0 && ample > needed) {
    code = grow_on_disk(budget, store, needed);
  }
  if (code != 0) {
    refuse(call, budget, needed, code);
  }
}

// What gcc's -fsanitize=kernel-address calls at each access. These only count, inside one arena.
#include <stddef.h>
#include <stdint.h>

// test_accesses.py fills this in.
struct {
  uintptr_t start;
  size_t bytes;
  int *reads, *writes, *narrow; // a count for each byte
} arena;

static void count(int *counts, uintptr_t address, size_t bytes) {
  size_t offset = address - arena.start;
  for (size_t at = offset; offset < arena.bytes && at < offset + bytes; at++) {
    counts[at]++;
    arena.narrow[at] += bytes != 16 || address % 16 != 0;
  }
}

void __wrap___asan_loadN_noabort(uintptr_t address, size_t bytes) {
  count(arena.reads, address, bytes);
}
void __wrap___asan_storeN_noabort(uintptr_t address, size_t bytes) {
  count(arena.writes, address, bytes);
}

#define COUNT_SIZE(bytes)                                                                          \
  void __wrap___asan_load##bytes##_noabort(uintptr_t address) {                                    \
    count(arena.reads, address, bytes);                                                            \
  }                                                                                                \
  void __wrap___asan_store##bytes##_noabort(uintptr_t address) {                                   \
    count(arena.writes, address, bytes);                                                           \
  }
COUNT_SIZE(1)
COUNT_SIZE(2)
COUNT_SIZE(4)
COUNT_SIZE(8)
COUNT_SIZE(16)
